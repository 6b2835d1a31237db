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
        blocks = [
            f"**Score {episode.score:.3g}.** Prompt:\n\n{_literal(episode.info.get('prompt', ''))}"
            f"\n\nReply:\n\n{_literal(episode.info['completion'])}"
            for episode in shown[:: max(1, len(shown) // _SAMPLES)][:_SAMPLES]
        ]
        if blocks:
            self._writer.add_text(tag, "\n\n".join(blocks), steps)


def _literal(text: str) -> str:
    """TensorBoard renders Markdown. Indented by four spaces, text stays text."""
    text = str(text).encode(errors="replace").decode()
    return "\n".join("    " + line for line in re.split(r"\r\n|\r|\n", text))
