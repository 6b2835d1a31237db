"""The `ppo_gym/` env ids. All but one are a `TextEnv` with some arguments filled in."""

from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

TEXT_VECTOR_ENV = "ppo_gym.envs.text.vector_env:TextVectorEnv"
GYMNASIUM = "ppo_gym/Gymnasium-v0"  # what `ppo-gym train ENV_ID --model M` trains on
PETTING_ZOO = "ppo_gym/PettingZoo-v0"
PETTING_ZOO_TEXT = "ppo_gym/PettingZooText-v0"  # what that is with --model
OPEN_ENV = "ppo_gym/OpenEnv-v0"
GAMES_FOR_SEVERAL = (PETTING_ZOO, PETTING_ZOO_TEXT, "ppo_gym/TextArena-v0")
GAMES = "ppo_gym.envs.suites"


def _game(adapter: str) -> dict[str, str | int]:
    return {"dialogue": f"{GAMES}.{adapter}", "dialogue_workers": 1}


TEXT_ENVS: dict[str, dict[str, str | int]] = {
    "ppo_gym/Text-v0": {},
    "ppo_gym/Sentiment-v0": {
        "tokenizer": "distilbert/distilgpt2",
        "prompts": "ppo_gym:review_openings",
        "reward": "distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE",
        "max_new_tokens": 16,
        "max_prompt_tokens": 48,
        "eval_prompts": 64,
    },
    "ppo_gym/Fields-v0": {
        "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dialogue": "ppo_gym.envs.text.puzzles:Fields",
        "system_prompt": "Be brief.",
        "max_prompt_tokens": 96,
        "max_new_tokens": 8,
        "max_turns": 1,
    },
    "ppo_gym/Lookup-v0": {
        "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dialogue": "ppo_gym.envs.text.puzzles:Lookup",
        "system_prompt": "Be brief.",
        "max_prompt_tokens": 96,
        "max_new_tokens": 6,
        "max_turns": 2,
    },
    GYMNASIUM: _game("gymnasium_game:GymnasiumGame"),
    "ppo_gym/ReasoningGym-v0": _game("reasoning:ReasoningGym"),
    "ppo_gym/GEM-v0": _game("gem:GEM"),
    "ppo_gym/TextArena-v0": _game("text_arena:TextArena"),
    PETTING_ZOO_TEXT: _game("petting_zoo_text:PettingZooText"),
    OPEN_ENV: {"dialogue": f"{GAMES}.open_env:OpenEnv"},
}

GAME_PACKAGES = {
    "ppo_gym/ReasoningGym-v0": "reasoning-gym",
    "ppo_gym/GEM-v0": "gem-llm",
    "ppo_gym/TextArena-v0": "textarena",
    PETTING_ZOO_TEXT: "pettingzoo",
}

# By name, so that a run's config.json holds no path into the installed package.
BUILT_IN_PROMPTS = {"ppo_gym:review_openings": Path(__file__).parent / "text/review_openings.txt"}


def register_envs() -> None:
    if PETTING_ZOO not in gym.registry:
        gym.register(
            PETTING_ZOO, vector_entry_point="ppo_gym.envs.games.vector_env:PettingZooVectorEnv"
        )
    for env_id, kwargs in TEXT_ENVS.items():
        if env_id not in gym.registry:
            gym.register(
                env_id,
                entry_point="ppo_gym.envs.text.env:TextEnv",
                vector_entry_point=TEXT_VECTOR_ENV,
                kwargs=kwargs,
            )


def is_text_env(spec: EnvSpec) -> bool:
    return spec.vector_entry_point == TEXT_VECTOR_ENV
