"""One episode of an iteration, step by step: as a table, and coloured by advantage."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ppo_gym.algorithm.agent import Agent, AgentHooks
from ppo_gym.algorithm.losses import PolicyBatch
from ppo_gym.escapes import for_html
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.runs.paths import check_new_file
from ppo_gym.writing import new_file

Step = dict[str, Any]

_BETTER, _WORSE = "33, 102, 172", "214, 96, 77"  # blue and red, which the colour-blind tell apart


@dataclass(frozen=True, repr=False)
class Trace:
    """`print` it, leave it last in a notebook's cell, `save` it, or give `rows` to pandas."""

    rows: list[Step]
    """For each step: its `action` and, for text, `token`; the env's own `reward`; `kl`, which is
    log pi - log pi_ref; the critic's `value`; and the `advantage` before it is normalised."""
    prompt: str | None
    scale: float
    """The advantage that gets full colour. It is the rollout's, so that episodes compare."""
    answers: dict[int, str] = field(default_factory=dict)
    """What a dialogue or a tool said, by the step that it came before."""

    def __repr__(self) -> str:
        lines = [list(self.rows[0]), *(list(map(_cell, row.values())) for row in self.rows)]
        return tabulate(lines, tablefmt="plain", stralign="right", disable_numparse=True)

    def save(self, path: str | Path) -> None:
        """Write a new HTML file."""
        with new_file(check_new_file(path, "save()", (".html",))) as partial:
            partial.write_bytes(page([self]))

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{name}</th>" for name in self.rows[0])
        body = "".join(
            f'<tr style="{self._colour(row)}">'
            + "".join(f"<td>{for_html(_cell(x))}</td>" for x in row.values())
            + "</tr>"
            for row in self.rows
        )
        table = f'<table style="text-align: right" cellpadding="4"><tr>{head}</tr>{body}</table>'
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self._text()}{table}</div>'

    def _text(self) -> str:
        if "token" not in self.rows[0]:
            return ""
        spans = "".join(
            f"{self._answer_before(row)}"
            f'<span style="{self._colour(row)}" title="advantage {row["advantage"]:.3f}">'
            f"{for_html(row['token'])}</span>"
            for row in self.rows
        )
        return f'<pre style="white-space: pre-wrap">{for_html(self.prompt or "")}{spans}</pre>'

    def _answer_before(self, row: Step) -> str:
        if row["step"] not in self.answers:
            return ""
        return f'\n<i style="color: gray">{for_html(self.answers[row["step"]])}</i>\n'

    def _colour(self, row: Step) -> str:
        strength = 0.6 * min(1.0, abs(row["advantage"]) / (self.scale or 1.0))
        return f"background: rgba({_BETTER if row['advantage'] > 0 else _WORSE}, {strength:.2f})"


class Tracer:
    """Keeps the numbers of each valid step of a rollout. Its observations may be large, and go."""

    def __init__(self, buffer: RolloutBuffer, batch: PolicyBatch, agent: Agent) -> None:
        self._episodes, self._actions, self._batch = buffer.episodes, buffer.actions, batch
        self._numbers = buffer.episode[buffer.ends & buffer.valid]
        self._episode = buffer.episode[buffer.valid]
        self._rewards = buffer.rewards[buffer.valid].float()
        self._describe = AgentHooks.of(agent).describe_actions

    def trace(self, index: int) -> Trace:
        batch, info = self._batch, self._episodes[index].info
        own = (self._episode == self._numbers[index]).nonzero().flatten()
        actions = self._actions[own].tolist()
        columns = {"step": range(len(own)), "action": actions}
        if self._describe:
            columns.update(self._describe(actions))
        columns["reward"] = self._rewards[own].tolist()
        if batch.reference_log_prob is not None:
            columns["kl"] = (batch.old_log_prob - batch.reference_log_prob)[own].tolist()
        if batch.returns is not None and batch.old_value is not None:
            columns["value"] = batch.old_value[own].tolist()
        columns["advantage"] = batch.advantage[own].tolist()
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        scale = 2 * float(batch.advantage.square().mean().sqrt())
        earlier = self._episodes[index].length - len(rows)  # steps that another rollout has
        answers = (
            {step - earlier: text for step, text in info.get("answers", ())}
            if "messages" in info
            else {}
        )
        return Trace(rows, str(info["prompt"]) if "prompt" in info else None, scale, answers)


def page(traces: list[Trace]) -> bytes:
    top = (
        '<!doctype html><meta charset="utf-8"><title>Advantages</title>'
        '<body style="font-family: sans-serif"><p>Blue steps turned out better than expected, and '
        "red ones worse.</p>"
    )
    return "<hr>".join([top, *(trace._repr_html_() for trace in traces)]).encode(errors="replace")


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    return f"{value:.3f}" if isinstance(value, float) else repr(value)
