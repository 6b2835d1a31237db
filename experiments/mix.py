"""One model learns two tasks at once: naming a field, and looking a password up over two turns.

python experiments/mix.py
"""

import ppo_gym

ppo_gym.make(
    tasks={"fields": {"env_id": "ppo_gym/Fields-v0"}, "lookup": {"env_id": "ppo_gym/Lookup-v0"}},
    num_iterations=30,
    eval_every=30,
    eval_episodes=192,
).train()
