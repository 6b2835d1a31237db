"""An evaluation in full: as lines for a person, and as JSON for a script."""

import math
from pathlib import Path

from ppo_gym.analysis.evaluation import Evaluation
from ppo_gym.escapes import for_json_line
from ppo_gym.writing import new_file

_KEPT = (
    "start_id",
    "prompt",
    "completion",
    "messages",
    "ended",
    "is_success",
    "metrics",
    "task",
    "player",
    "outcome",
)


def lines(evaluation: Evaluation, success_at: float) -> list[str]:
    """What there is to say besides the mean return."""
    said = []
    if evaluation.samples > 1:
        said += ["", f"{'k':>5}  {'pass@k':<18}best of k, with standard errors over prompts"]
        for k in _tries(evaluation):
            passed, best = evaluation.pass_at(k, success_at), evaluation.best_of(k)
            cells = [_with_error(x.mean, x.standard_error) for x in (passed, best)]
            said.append(f"{k:>5}  {cells[0]:<18}{cells[1]}")
    if gap := evaluation.difference:
        interval = f"95% interval {gap.low:+z.3f} to {gap.high:+z.3f}"
        if math.isnan(gap.low):
            interval = "and a single start gives no interval"
        actions = " and with sampled actions" if evaluation.deterministic else ""
        said += ["", f'The lead over "against", from the same starts{actions}:']
        said += [f"  {gap.mean:+z.3f}, {interval}"]
    return said


def _with_error(mean: float, error: float) -> str:
    """A single prompt gives none."""
    return f"{mean:z.3f}" + ("" if math.isnan(error) else f" +/- {error:.3f}")


def as_json(evaluation: Evaluation, success_at: float) -> dict[str, object]:
    tries = _tries(evaluation)
    report: dict[str, object] = {
        "episodes": len(evaluation.episodes),
        "left_out": evaluation.left_out,
        "cut": evaluation.cut,
        "samples": evaluation.samples,
        "mean_return": evaluation.mean_return,
        "standard_error": evaluation.standard_error,
        "kl": evaluation.kl,
        "pass_at": {k: evaluation.pass_at(k, success_at)._asdict() for k in tries},
        "best_of": {k: evaluation.best_of(k)._asdict() for k in tries},
    }
    report |= evaluation.outcomes
    for key, parts in (("tasks", evaluation.by_task), ("players", evaluation.by_player)):
        if parts:
            report[key] = {name: _brief(x) for name, x in parts.items()}
    if evaluation.deterministic:
        report["deterministic"] = as_json(evaluation.deterministic, success_at)
    if evaluation.against and (gap := evaluation.difference):
        report |= {"against": as_json(evaluation.against, success_at), "difference": gap._asdict()}
    return report


def _brief(evaluation: Evaluation) -> dict[str, object]:
    own = {"mean_return": evaluation.mean_return, "standard_error": evaluation.standard_error}
    return {"episodes": len(evaluation.episodes), **own, **evaluation.outcomes}


def write_episodes(evaluation: Evaluation, path: Path) -> None:
    sides = {"evaluated": evaluation, "against": evaluation.against}
    with new_file(path) as partial, partial.open("x", encoding="utf-8", errors="replace") as file:
        for side, played in sides.items():
            for x in played.episodes if played else ():
                kept = {key: x.info[key] for key in _KEPT if key in x.info}
                file.write(
                    for_json_line({"side": side, "score": x.score, "length": x.length, **kept})
                )


def _tries(evaluation: Evaluation) -> list[int]:
    """Powers of two, and all the samples. Where episodes were left out, only as many as remain."""
    most = min(evaluation.samples, evaluation.most_tries)
    return sorted({*(2**n for n in range(most.bit_length())), most})
