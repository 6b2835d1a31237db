"""What a run shows in the terminal: a progress bar, then a summary."""

import sys
import textwrap
from itertools import zip_longest

from tqdm import tqdm

from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.escapes import for_one_line
from ppo_gym.training.report import Report

_SAMPLES = 4
_WIDTH = 96


class ProgressBar:
    def __init__(self, quiet: bool, progress: float) -> None:
        self._bar = tqdm(
            total=1.0,
            initial=progress,
            disable=quiet,
            bar_format="{desc}{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 10,  # a log file keeps every redraw
            miniters=0,
        )

    def move(self, progress: float, status: str) -> None:
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(progress - self._bar.n)

    def close(self) -> None:
        self._bar.close()


def status(report: Report, recent_return: float | None) -> str:
    parts = [f"{report.steps:,} steps"]
    if recent_return is not None:
        parts.append(f"return {_number(recent_return)}")
    if "objective/kl" in report.metrics:
        parts.append(f"KL {report.metrics['objective/kl']:z.2f}")
    return ", ".join(parts)


def summary(evaluations: dict[str, Evaluation]) -> str:
    """Mean return under each heading and, where episodes have replies, a few side by side."""
    episodes = max((evaluation.episodes for evaluation in evaluations.values()), key=len)
    prompts = len({str(episode.info["prompt"]) for episode in episodes if "prompt" in episode.info})
    repeats = f" on {prompts} different prompts" if 0 < prompts < len(episodes) else ""
    repeats = repeats.replace(" 1 different prompts", " one prompt")
    lines = [
        "",
        f"Mean return of {len(episodes)} held-out episodes{repeats}, with its standard error:",
    ]
    for name, evaluation in evaluations.items():
        kl = "" if evaluation.kl is None else f"   KL {evaluation.kl:z.2f}"
        left_out = f"   {evaluation.left_out} left out" if evaluation.left_out else ""
        cut = f"   {evaluation.cut} cut at a limit" if evaluation.cut else ""
        lines.append(f"  {name:<8}{_score(evaluation)}{kl}{cut}{left_out}{_games(evaluation)}")
        parts = evaluation.by_task or (evaluation.by_player if evaluation.outcomes else {})
        lines += [f"  {'':<8}{_score(x)}{_games(x)}   {for_one_line(k)}" for k, x in parts.items()]
        if greedy := evaluation.deterministic:
            lines.append(
                f"  {'':<8}{_score(greedy)}{_games(greedy)}   deterministic, as in an export"
            )
    return "\n".join(lines + _side_by_side(evaluations))


def _score(evaluation: Evaluation) -> str:
    mean, error = evaluation.mean_return, evaluation.standard_error
    if len(evaluation.episodes) < 2:
        return f"{_number(mean):>7}"
    decimals = 3 if 0 < error < 0.5 or abs(mean) + error < 2 else 1
    return f"{mean:z7.{decimals}f} +/- {error:.{decimals}f}"


def _games(evaluation: Evaluation) -> str:
    shares = [f"{share:.1%} {name}" for name, share in evaluation.outcomes.items()]
    return f"   {', '.join(shares)}" if shares else ""


def _side_by_side(evaluations: dict[str, Evaluation]) -> list[str]:
    width = _WIDTH // len(evaluations) - 2
    lines = []
    rows = zip(
        *(evaluation.episodes[:_SAMPLES] for evaluation in evaluations.values()), strict=False
    )
    for episodes in rows:
        if not all("completion" in episode.info for episode in episodes):
            continue
        lines += ["", *_wrap(episodes[0].info.get("prompt", ""), _WIDTH)]
        cells = [
            _wrap(f"{name} ({episode.score:.2f}): {episode.info['completion'].strip(' ')}", width)
            for name, episode in zip(evaluations, episodes, strict=True)
        ]
        for parts in zip_longest(*cells, fillvalue=""):
            lines.append("".join(f"  {part:<{width}}" for part in parts).rstrip())
    return lines


def _wrap(text: str, width: int) -> list[str]:
    """Wrapped, with escapes for whatever would command the terminal or fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = for_one_line(str(text)).encode(encoding, "backslashreplace").decode(encoding)
    return textwrap.wrap(text, width, max_lines=4, placeholder=" ...")


def _number(value: float) -> str:
    return f"{value:z.3f}" if abs(value) < 2 else f"{value:.1f}"
