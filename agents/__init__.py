"""Networks that act and evaluate."""

from typing import TYPE_CHECKING

from ppo_gym.lazy import lazy_exports

if TYPE_CHECKING:
    from ppo_gym.agents.language import LanguageAgent
    from ppo_gym.agents.mlp import MLPAgent

__all__ = ["LanguageAgent", "MLPAgent"]
__getattr__ = lazy_exports(__name__, {"language": ["LanguageAgent"], "mlp": ["MLPAgent"]})
