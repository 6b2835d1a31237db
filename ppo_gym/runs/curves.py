"""TensorBoard events. The x axis is valid environment steps, and the tags are CleanRL's."""

import re
from pathlib import Path

from ppo_gym.algorithm.evaluation import Evaluation
from ppo_gym.algorithm.experience import Episode
from ppo_gym.algorithm.report import Report

_SAMPLES = 4


class Curves:
    def __init__(self, run_dir: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow, and `iterate()` never needs it

        self._writer = SummaryWriter(str(run_dir), flush_secs=5)

    def add_report(self, report: Report) -> None:
        for tag, value in report.metrics.items():
            self._writer.add_scalar(tag, value, report.steps)
        self._add_samples("samples/train", report.episodes, report.steps)

    def add_evaluation(self, evaluation: Evaluation, steps: int) -> None:
        self._writer.add_scalar("eval/episodic_return", evaluation.mean_return, steps)
        if evaluation.kl is not None:
            self._writer.add_scalar("eval/kl", evaluation.kl, steps)
        self._add_samples("samples/eval", evaluation.episodes, steps)

    def close(self) -> None:
        self._writer.close()

    def _add_samples(self, tag: str, episodes: list[Episode], steps: int) -> None:
        shown = [episode for episode in episodes if "completion" in episode.info]
        blocks = [_sample(episode) for episode in shown[:: len(shown) // _SAMPLES or 1][:_SAMPLES]]
        if blocks:
            self._writer.add_text(tag, "\n\n".join(blocks), steps)


def _sample(episode: Episode) -> str:
    parts = {"Prompt": episode.info.get("prompt", ""), "Reply": episode.info["completion"]}
    if extra := episode.info.get("extra"):
        parts["Logged"] = "\n".join(f"{name}: {value}" for name, value in extra.items())
    body = "\n\n".join(f"{title}:\n\n{_literal(text)}" for title, text in parts.items())
    return f"**Score {episode.score:.3g}.** {body}"


def _literal(text: str) -> str:
    """TensorBoard renders Markdown. Indented by four spaces, text stays text."""
    text = str(text).encode(errors="replace").decode()
    return "\n".join("    " + line for line in re.split(r"\r\n|\r|\n", text))
