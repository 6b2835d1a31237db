"""What a policy observes of a text episode, and how long that may be."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings
from ppo_gym.envs.text.episode import TextEpisode

Observation = dict[str, np.ndarray]

SHORTER_EPISODES = (
    "Lower max_new_tokens (--max-new-tokens) or max_prompt_tokens (--max-prompt-tokens) or, in a "
    "dialogue, max_turns (--max-turns) or max_episode_tokens (--max-episode-tokens)."
)
_ANSWER_TOKENS = 128


class Observer:
    """The tokens so far, padded on the right. If replies may be restricted, `allowed_ids` has the
    tokens that may come next, padded with -1. Where it has none, any may."""

    def __init__(self, vocabulary_size: int, length: int, has_choices: bool) -> None:
        self.length = length
        parts: dict[str, spaces.Space] = {
            "input_ids": spaces.Box(0, vocabulary_size - 1, (length,), np.int64),
            "attention_mask": spaces.Box(0, 1, (length,), np.int8),
        }
        if has_choices:
            shape = (limits.CHOICES.most,)
            parts["allowed_ids"] = spaces.Box(-1, vocabulary_size - 1, shape, np.int32)
        self.space = spaces.Dict(list(parts.items()))

    def __call__(self, episodes: list[TextEpisode]) -> Observation:
        ids = np.zeros((len(episodes), self.length), np.int64)
        mask = np.zeros(ids.shape, np.int8)
        for i, episode in enumerate(episodes):
            ids[i, : len(episode.tokens)] = episode.tokens
            mask[i, : len(episode.tokens)] = 1
        observation: Observation = {"attention_mask": mask, "input_ids": ids}
        if "allowed_ids" in self.space.spaces:
            observation["allowed_ids"] = np.full((len(ids), limits.CHOICES.most), -1, np.int32)
            for row, episode in zip(observation["allowed_ids"], episodes, strict=True):
                allowed = episode.choices.allowed(episode.reply) if episode.choices else []
                row[: len(allowed)] = allowed
        return observation


def tokens_after_prompt(settings: TextSettings) -> int:
    """The most that the model may have to read."""
    if not (settings.has_turns and settings.history):
        return settings.max_new_tokens
    if settings.max_episode_tokens is not None:
        return settings.max_episode_tokens
    answers = settings.max_turns - 1
    return settings.max_turns * settings.max_new_tokens + answers * _ANSWER_TOKENS


def fit_prompts_to(context: int, settings: TextSettings, budget: int) -> TextSettings:
    """Lower `max_prompt_tokens` to what a model's context leaves beside `budget` tokens."""
    if 0 < context - budget < settings.max_prompt_tokens:
        return replace(settings, max_prompt_tokens=context - budget)
    return settings
