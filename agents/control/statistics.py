"""Updates an agent's normalisers, without changing what a network that came trained does.

A new network gains from normalised inputs, and has nothing to lose. One that was trained before
there were statistics, by cloning say, has each change of them undone in its first layers, as
PopArt (van Hasselt et al., 2016) does in the last.
"""

import torch
from torch import Tensor, nn

from ppo_gym.agents.control.features import Features
from ppo_gym.agents.control.networks import Head, Network, is_as_built
from ppo_gym.algorithm.normalizers import RunningMoments
from ppo_gym.distributed.sharding import local_shard
from ppo_gym.spaces import Tree


class Statistics:
    def __init__(self, features: Features) -> None:
        self._features = features
        self._trained: list[Network | Head] | None = None  # as the last rollout began
        self._counts_of_script: dict[RunningMoments, int] = {}  # taken before any rollout

    def begin_rollout(self, actor: Network, critic: Network | Head | None) -> None:
        """After its update every network would look trained."""
        if normalizers := self._normalizers():
            self._trained = _trained_of(actor, critic)
            for normalizer in normalizers:
                normalizer.clips_at_once = actor not in self._trained

    def update(self, obs: Tree, actor: Network, critic: Network | Head | None) -> None:
        trained = _trained_of(actor, critic) if self._trained is None else self._trained
        has_policy = actor in trained
        for of_pixels, pixels in self._features.raw_pixels(obs):
            # A convolution cannot undo a change to each pixel, so theirs stay as they are.
            if of_pixels.is_for_trained or (has_policy and self._is_new_to_ppo(of_pixels)):
                of_pixels.keep_for_trained()
            else:
                of_pixels.update(pixels)
        if (moments := self._features.normalizer) is not None:
            is_new = self._is_new_to_ppo(moments)
            mean, std = moments.mean.clone(), moments.std
            moments.update(self._features.raw_numbers(obs), for_trained=has_policy and is_new)
            for network in trained if is_new or moments.is_for_trained else ():
                self._undo(network, moments.std / std, (moments.mean - mean) / std)
        if self._trained is None:
            self._counts_of_script = {x: int(x.count) for x in self._normalizers()}

    def _normalizers(self) -> list[RunningMoments]:
        return [x for x in self._features.modules() if isinstance(x, RunningMoments)]

    def _is_new_to_ppo(self, moments: RunningMoments) -> bool:
        return int(moments.count) == self._counts_of_script.get(moments, 0)

    @torch.no_grad()
    def _undo(self, network: Network | Head, ratio: Tensor, shift: Tensor) -> None:
        """An old input is the new one times `ratio`, plus `shift`."""
        columns = slice(self._features.size - len(ratio), self._features.size)
        for part in (network.mlp, getattr(network, "to_memory", None)):
            if part is not None:
                layer = next(x for x in part.modules() if isinstance(x, nn.Linear))
                weight = local_shard(layer.weight)[:, columns]
                local_shard(layer.bias).add_(weight @ shift)
                weight.mul_(ratio)


def _trained_of(*networks: Network | Head | None) -> list[Network | Head]:
    """A network that a script put in place of ours has first layers that we do not know."""
    return [x for x in networks if isinstance(x, Network | Head) and not is_as_built(x)]
