"""Published algorithms, each as the settings that make it. A recipe is its row and nothing more."""

from typing import Literal

from ppo_gym.config.fields import Values

RecipeName = Literal[
    "ppo", "vapo", "grpo", "dr-grpo", "dapo", "gspo", "cispo", "rloo", "reinforce++", "distill"
]

# fmt: off
RECIPES: dict[str, Values] = {
    "ppo":         {"advantage": "gae"},
    "vapo":        {"advantage": "gae", "num_steps": None, "clip_coef_high": 0.28, "kl_coef": 0.0,
                    "critic_warmup": 1, "critic_rate_factor": 2.0, "critic_lambda": 1.0,
                    "adaptive_lambda": 0.05, "gae_lambda": 0.8, "discount_by": "step"},
    "grpo":        {"advantage": "grpo", "loss_reduction": "episode", "kl_coef": 0.04},
    "dr-grpo":     {"advantage": "dr_grpo", "loss_reduction": "constant", "kl_coef": 0.0},
    "dapo":        {"advantage": "grpo", "clip_coef_high": 0.28, "kl_coef": 0.0,
                    "refill_groups": 3, "overlong_share": 0.2},
    "gspo":        {"advantage": "grpo", "surrogate": "gspo", "loss_reduction": "episode",
                    "clip_coef": 3e-4, "clip_coef_high": 4e-4, "kl_coef": 0.0},
    "cispo":       {"advantage": "grpo", "surrogate": "cispo", "clip_coef_high": 4.0,
                    "kl_coef": 0.0},
    "rloo":        {"advantage": "rloo", "surrogate": "sequence", "loss_reduction": "episode"},
    "reinforce++": {"advantage": "reinforce", "norm_adv": True},
    "distill":     {"advantage": "none", "kl_in": "advantage", "kl_coef": 1.0, "ent_coef": 0.0},
}
# fmt: on
