"""What a policy observes of a text episode."""

import numpy as np
from gymnasium import spaces

from ppo_gym import limits
from ppo_gym.envs.text.episode import TextEpisode

Observation = dict[str, np.ndarray]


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
