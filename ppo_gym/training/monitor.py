"""Watches the curves, and says once what is going wrong. docs/reading-a-run.md has the rules."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from gymnasium import Space, spaces

from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.errors import TrainingWarning, name_and_flag
from ppo_gym.rollout.buffer import Episode

_WINDOW = 3  # iterations that a rule averages over
_RETURN, _ENTROPY, _STEP = "charts/episodic_return", "losses/entropy", "losses/approx_kl"
_FIT, _PAIRS = "losses/explained_variance", "text/distinct_word_pairs"
_LEFT_OUT = "charts/left_out"


@dataclass
class Memory:
    """All that the monitor remembers, ready for JSON. It does not grow with the iterations."""

    first: dict[str, float] = field(default_factory=dict)
    recent: dict[str, list[float]] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)  # of the means of `recent`
    counts: dict[str, int] = field(default_factory=dict)
    episodes: int = 0
    score_range: list[float] = field(default_factory=list)
    best_evaluation: list[float] = field(default_factory=list)  # mean, error, training return
    warned: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, object]:
        """A copy that later iterations leave alone: they replace the inner lists."""
        return {name: copy.copy(value) for name, value in vars(self).items()}


class Monitor:
    def __init__(self, config: PPOConfig, action_space: Space, has_teacher: bool = False) -> None:
        self._has_teacher = has_teacher
        self.memory, self._config, self._action_space = Memory(), config, action_space
        self._news: list[str] = []

    def after_iteration(
        self, metrics: Mapping[str, float], episodes: list[Episode], progress: float
    ) -> list[str]:
        """The new warnings, which it has also issued."""
        memory = self.memory
        for tag, value in metrics.items():
            if tag.startswith(("charts/ep", _LEFT_OUT, "losses/", "objective/kl", "text/")):
                memory.first.setdefault(tag, value)
                memory.counts[tag] = memory.counts.get(tag, 0) + 1
                memory.recent[tag] = [*memory.recent.get(tag, ()), value][-_WINDOW:]
                if memory.counts[tag] >= _WINDOW:
                    memory.highest[tag] = max(memory.highest.get(tag, -math.inf), self._now(tag))
        if scores := [*memory.score_range, *(episode.score for episode in episodes)]:
            memory.score_range = [min(scores), max(scores)]
        memory.episodes += len(episodes)
        self._policy(progress)
        self._updates()
        self._rewards(progress)
        self._replies()
        return self._take_news()

    def after_evaluation(self, evaluation: Evaluation) -> list[str]:
        self._held_out(evaluation)
        return self._take_news()

    def _policy(self, progress: float) -> None:
        kl = self._now("objective/kl")
        if kl > 20 + self._now("charts/episodic_length") / 4 and not self._has_teacher:
            self._warn(
                "runaway KL",
                f"The policy is running away from its start: KL is {kl:.0f} per episode. A high "
                f"score may now come from exploiting the reward. Raise {name_and_flag('kl_coef')}"
                f", or set {name_and_flag('adaptive_kl')}.",
            )
        spread = self._spread()
        if (spread < 0.01 and progress < 0.25) or (spread < 0.05 and not self._has_improved()):
            self._warn(
                "entropy collapse",
                f"The policy has stopped exploring: entropy fell from {self._first(_ENTROPY):.2f} "
                f"to {self._now(_ENTROPY):.3f}. Lower {name_and_flag('learning_rate')}, or raise "
                f"{name_and_flag('ent_coef')}.",
            )

    def _updates(self) -> None:
        config, memory = self._config, self.memory
        if (gap := memory.recent["losses/sampler_gap"][-1]) > 0.05:
            self._warn(
                "sampler gap",
                f"The sampler disagrees with the trainer: on the same weights their log-probs "
                f"differ by {gap:.2f}, which distorts the ratio. Set "
                f"{name_and_flag('precision')} to fp32. In an agent of your own, make act and "
                "evaluate use one distribution.",
            )
        if (share := self._now("losses/clipfrac")) > 0.5:
            self._warn(
                "clipping",
                f"{share:.0%} of the steps are clipped, so the updates overshoot. Lower "
                f"{name_and_flag('learning_rate')} or {name_and_flag('update_epochs')}.",
            )
        # The first step of an update starts from the rollout's policy, and so measures nothing.
        measurable = config.update_epochs * config.num_minibatches > 1
        updates = memory.counts[_STEP] - config.critic_warmup
        if measurable and updates >= 8 and memory.highest[_STEP] < 1e-5 and self._scores_vary():
            self._warn(
                "timid updates",
                "The updates are too timid to move the policy: the KL of one has never passed "
                f"{memory.highest[_STEP]:.0e}. Raise {name_and_flag('learning_rate')}.",
            )
        if memory.counts.get(_FIT, 0) >= 20 and memory.highest[_FIT] < 0.02:
            self._warn(
                "critic",
                "The critic explains nothing of the returns, so it adds noise to the advantages. "
                f"Set {name_and_flag('norm_reward')} if returns are large, or raise "
                f"{name_and_flag('vf_coef')}, or do without a critic: set "
                f"{name_and_flag('advantage')} to grpo.",
            )

    def _rewards(self, progress: float) -> None:
        memory = self.memory
        if (share := fmean(memory.recent.get(_LEFT_OUT, [0]))) > 0.1:
            self._warn(
                "left out",
                f"{share:.0%} of the episodes were left out for lack of a score, so the rest may "
                f"be no fair sample. If they were cut, set {name_and_flag('max_new_tokens')} or "
                f"another limit. Else check the reward, or raise {name_and_flag('call_retries')}.",
            )
        had_time = memory.episodes >= 32 and (progress >= 0.2 or memory.episodes >= 2000)
        if had_time and not self._scores_vary() and self._config.advantage != "none":
            self._warn(
                "constant reward",
                f"The reward never varies: all {memory.episodes:,} episodes scored "
                f"{memory.score_range[0]:g}, so none can be preferred. Check the reward, give "
                f"partial credit, or explore more with {name_and_flag('ent_coef')}.",
            )

    def _replies(self) -> None:
        for tag, kept in ((_PAIRS, 0.5), ("text/distinct_replies", 0.2)):
            if self._now(tag) < kept * self._first(tag):
                what = tag.removeprefix("text/").replace("_", " ")
                self._warn(
                    "diversity collapse",
                    f"The replies are collapsing into repetition: {what} fell from "
                    f"{self._first(tag):.0%} to {self._now(tag):.0%}. Read some, and raise "
                    f"{name_and_flag('kl_coef')}.",
                )
        then, now = self._first("text/ended"), self._now("text/ended")
        if then >= 0.25 and now < then / 4:
            self._warn(
                "length",
                f"Replies are running to the length cap: {now:.0%} end by themselves, down from "
                f"{then:.0%}. Set {name_and_flag('no_end_penalty')} or "
                f"{name_and_flag('length_penalty')}, or raise {name_and_flag('max_new_tokens')}.",
            )

    def _held_out(self, evaluation: Evaluation) -> None:
        mean, error, training = (
            evaluation.mean_return,
            evaluation.standard_error,
            self._now(_RETURN),
        )
        best = self.memory.best_evaluation
        if not best or mean >= best[0]:
            self.memory.best_evaluation = [mean, error] + (
                [] if math.isnan(training) else [training]
            )
            return
        training_then = best[2] if len(best) > 2 else self._first(_RETURN)
        fall = best[0] - mean  # and a rise that is small beside it is noise
        low, high = self.memory.score_range or (0, 0)
        is_real = fall > max(3 * math.hypot(error, best[1]), (high - low) / 10)
        if is_real and training - training_then > fall / 2:
            self._warn(
                "held-out score",
                f"The training score is rising while the held-out score falls, from {best[0]:.3g} "
                f"to {mean:.3g}. Train on more varied episodes, or raise "
                f"{name_and_flag('kl_coef')}. --checkpoint best has the best weights so far.",
            )

    def _spread(self) -> float:
        """How random the policy is, as a share of how random it was."""
        then, now = self._first(_ENTROPY), self._now(_ENTROPY)
        space = self._action_space
        if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
            return math.exp(min(now - then, 0) / space.low.size)  # of its standard deviation
        return now / max(then, 0.5)  # the first update may already have collapsed it

    def _has_improved(self) -> bool:
        low, high = self.memory.score_range or (0, 0)
        return self._now(_RETURN) > self._first(_RETURN) + 0.1 * (high - low)

    def _scores_vary(self) -> bool:
        return len(set(self.memory.score_range)) != 1

    def _first(self, tag: str) -> float:
        return self.memory.first.get(tag, math.nan)

    def _now(self, tag: str) -> float:
        """NaN, which no rule fires on, until a window is full."""
        recent = self.memory.recent.get(tag, ())
        return fmean(recent) if len(recent) == _WINDOW else math.nan

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self.memory.warned:
            self.memory.warned.append(topic)
            self._news.append(message)
            if ranks.rank() == 0:
                warnings.warn(message, TrainingWarning, stacklevel=1)

    def _take_news(self) -> list[str]:
        news, self._news = self._news, []
        return news
