"""Updates an agent's observation normalisers without changing a pretrained network's outputs.

If a network was trained before there were statistics, by behaviour cloning say, each change of
them is compensated in its first layers, as PopArt (van Hasselt et al., 2016) does in the last.
"""

import torch
from torch import Tensor, nn

from ppo_gym.agents.control.features import Features
from ppo_gym.agents.control.networks import Head, Network, is_untrained
from ppo_gym.algorithm.normalizers import RunningMoments
from ppo_gym.distributed.sharding import local_shard
from ppo_gym.spaces import Tree


class NormalizerUpdater:
    def __init__(self, features: Features) -> None:
        self._features = features
        self._pretrained: list[Network | Head] | None = None  # at the start of the last rollout
        self._counts_before_ppo: dict[RunningMoments, int] = {}  # from a script's own updates

    def begin_rollout(self, actor: Network, critic: Network | Head | None) -> None:
        """Notes which networks are trained. After the update, all of them would look so."""
        if normalizers := self._normalizers():
            self._pretrained = _pretrained_networks(actor, critic)
            for normalizer in normalizers:
                normalizer.clips_at_once = actor not in self._pretrained

    def update(self, obs: Tree, actor: Network, critic: Network | Head | None) -> None:
        pretrained = self._pretrained
        if pretrained is None:
            pretrained = _pretrained_networks(actor, critic)
        is_pretrained = actor in pretrained
        for pixel_moments, pixels in self._features.raw_pixels(obs):
            # A convolution cannot compensate for per-pixel changes, so those statistics are frozen.
            if pixel_moments.is_for_trained or (
                is_pretrained and self._is_new_to_ppo(pixel_moments)
            ):
                pixel_moments.keep_for_trained()
            else:
                pixel_moments.update(pixels)
        if (moments := self._features.normalizer) is not None:
            is_new = self._is_new_to_ppo(moments)
            mean, std = moments.mean.clone(), moments.std
            moments.update(self._features.raw_numbers(obs), for_trained=is_pretrained and is_new)
            if is_new or moments.is_for_trained:
                for network in pretrained:
                    self._compensate(network, moments.std / std, (moments.mean - mean) / std)
        if self._pretrained is None:
            self._counts_before_ppo = {x: int(x.count) for x in self._normalizers()}

    def _normalizers(self) -> list[RunningMoments]:
        return [x for x in self._features.modules() if isinstance(x, RunningMoments)]

    def _is_new_to_ppo(self, moments: RunningMoments) -> bool:
        return int(moments.count) == self._counts_before_ppo.get(moments, 0)

    @torch.no_grad()
    def _compensate(self, network: Network | Head, ratio: Tensor, shift: Tensor) -> None:
        """Rescales the first layers, given that `old_input = new_input * ratio + shift`."""
        columns = slice(self._features.size - len(ratio), self._features.size)
        for part in (network.mlp, getattr(network, "to_memory", None)):
            if part is not None:
                layer = next(x for x in part.modules() if isinstance(x, nn.Linear))
                weight = local_shard(layer.weight)[:, columns]
                local_shard(layer.bias).add_(weight @ shift)
                weight.mul_(ratio)


def _pretrained_networks(*networks: Network | Head | None) -> list[Network | Head]:
    """Skips any network that a script has swapped in, since its first layers are unknown."""
    return [x for x in networks if isinstance(x, Network | Head) and not is_untrained(x)]
