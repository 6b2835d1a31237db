"""Games for several players. Each seat that the policy plays is one env of a vector env."""
