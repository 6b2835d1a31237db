"""Detects a dataset's format: which columns hold the prompt, the completions, the tools and so
on."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ppo_gym.data.columns import no_such_column, normalized_name, same_name, shown_names
from ppo_gym.errors import InputError, flag

Kind = Literal["prompts", "demonstrations", "pairs"]
_Find = Callable[[str, Iterable[str]], str | None]  # (part, its usual names) -> its column
_Parts = tuple[str | None, list[str | None]]  # the columns of the prompt and of the completions

# The usual column names of each part. The first one that the data has is used.
_PROMPT = ("prompt", "prompts", "instruction", "question", "query", "problem", "input")
_CHAT = ("messages", "conversations", "conversation")
_COMPLETION = ("completion", "output", "response", "solution", "answer")
_CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen")
_REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")
_ADDITIONS = ("input", "context", "question")  # follow an instruction, as in Alpaca and Dolly
# These precede the prompt.
_CONTEXTS = ("context", "passage", "paragraph", "article", "document", "story")
_HISTORY = ("history", "chat_history", "conversation_history")
# A reply depends on these too, so the model must read them, or the data is refused.
_PARTS_OF_PROMPT = (
    *(*_CONTEXTS, *_HISTORY, "contexts", "passages", "paragraphs", "documents"),
    *("input", "instruction", "choices", "options"),
)
_MEDIA = re.compile(r"(image|img|picture|photo|video|audio)s?(_?(\d+|(path|url|file|bytes)s?))?")
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_OPTIONS = ("chat_template_kwargs",)


@dataclass(frozen=True)
class Layout:
    """The column that holds each part of a row, spelled as in the data."""

    prompt: str | None
    completions: tuple[str, ...]  # without a prompt, they are whole conversations or documents
    additions: tuple[str, ...]  # appended to the prompt, like Alpaca's "input"
    contexts: tuple[str, ...]  # prepended to the prompt
    history: str | None
    system: str | None
    tools: str | None
    options: str | None  # chat template kwargs
    unshown: tuple[str, ...]  # not shown to the model, though a reply may depend on them

    @property
    def columns(self) -> list[str]:
        parts = (
            self.prompt,
            *self.completions,
            *self.additions,
            *self.contexts,
            self.history,
            self.system,
            self.tools,
            self.options,
        )
        return [name for name in parts if name is not None]


def key_columns(kind: Kind, named: Mapping[str, str]) -> tuple[str, ...]:
    """The column names that identify a table's header. Bare items go under the first."""
    if kind == "pairs":
        return (named["chosen"],) if "chosen" in named else _CHOSEN
    if kind == "demonstrations" and "completion" in named:
        return (named["completion"],)
    if kind == "demonstrations":
        return ("text", *_COMPLETION, *_CHAT, *_CHOSEN)
    if "prompt" in named:
        return (named["prompt"],)
    return (*_PROMPT, *_CHAT, *_CHOSEN, "text")


def find_layout(
    columns: Sequence[str], kind: Kind, named: Mapping[str, str], source: str
) -> Layout:
    """Assigns columns to parts. `named` maps a part to the column that the user chose for it."""
    spelled = {normalized_name(name): name for name in reversed(columns)}
    spelled |= {name: name for name in columns if name in spelled}
    for part, name in named.items():
        if normalized_name(name) not in spelled:
            raise no_such_column(source, name, columns, flag(f"{part}_column"))
    taken = {
        part: name if name in columns else spelled[normalized_name(name)]
        for part, name in named.items()
    }

    def find(part: str, names: Iterable[str]) -> str | None:
        free = [spelled[x] for x in names if x in spelled and spelled[x] not in taken.values()]
        return taken.get(part) or next(iter(free), None)

    prompt, completions = _FINDERS[kind](find, bool(named))
    if None in completions or not (prompt or completions):
        raise _no_layout_error(kind, columns, source)

    def find_all(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(x for name in names if (x := find("", [name])) and x not in completions)

    is_instruction = same_name(prompt, "instruction") and not (kind == "prompts" and named)
    additions = find_all(_ADDITIONS) if is_instruction else ()
    # RL prompts are not extended: a context may be meant for the reward or a tool only, and a
    # history would turn the completions that a reward gets into messages.
    extends_prompt = prompt is not None and kind != "prompts"
    layout = Layout(
        prompt=prompt,
        completions=tuple(map(str, completions)),
        additions=additions,
        contexts=tuple(x for x in find_all(_CONTEXTS) if x not in additions)
        if extends_prompt
        else (),
        history=find("history", _HISTORY) if extends_prompt else None,
        system=find("system", _SYSTEM),
        tools=find("tools", _TOOLS),
        options=find("options", _OPTIONS),
        unshown=(),
    )
    others = (x for x in columns if x not in layout.columns)
    unshown = (x for x in others if normalized_name(x) in _PARTS_OF_PROMPT or is_media(x))
    return replace(layout, unshown=tuple(unshown))


def is_shown_to_model(column: str) -> bool:
    """Whether a column of that name belongs in what the model reads."""
    return normalized_name(column) in (*_PARTS_OF_PROMPT, *_SYSTEM, *_TOOLS)


def is_media(column: str) -> bool:
    return bool(_MEDIA.fullmatch(normalized_name(column)))


def _prompt_columns(find: _Find, has_names: bool) -> _Parts:
    """Without a prompt column, the prompt is what precedes a conversation's last reply."""
    prompt, chat, chosen = find("prompt", _PROMPT), find("chat", _CHAT), find("chosen", _CHOSEN)
    if prompt and (has_names or not chat or normalized_name(prompt) == "prompt"):
        return prompt, []
    if whole := chat or chosen:
        return None, [whole]
    return find("text", ["text"]), []


def _demonstration_columns(find: _Find, has_names: bool) -> _Parts:
    prompt, completion = find("prompt", _PROMPT), find("completion", _COMPLETION)
    chat, chosen = find("chat", _CHAT), find("chosen", _CHOSEN)
    is_trl_format = (normalized_name(prompt), normalized_name(completion)) == (
        "prompt",
        "completion",
    )
    if has_names or is_trl_format:
        return prompt, [completion or chosen]
    if chat:
        return None, [chat]
    if prompt and completion:
        return prompt, [completion]
    if text := find("text", ["text"]):
        return None, [text]
    return prompt, [chosen]


def _pair_columns(find: _Find, has_names: bool) -> _Parts:
    prompt = find("prompt", _PROMPT) or find("chat", _CHAT)
    return prompt, [find("chosen", _CHOSEN), find("rejected", _REJECTED)]


_FINDERS = {
    "prompts": _prompt_columns,
    "demonstrations": _demonstration_columns,
    "pairs": _pair_columns,
}


def _no_layout_error(kind: Kind, columns: Sequence[str], source: str) -> InputError:
    if kind == "prompts":
        return no_such_column(source, "prompt", columns)
    wanted, flags = '"chosen" and "rejected"', "--chosen-column and --rejected-column"
    if kind == "demonstrations":
        wanted = '"prompt" and "completion"; or "messages"; or "text"'
        flags = "--prompt-column and --completion-column"
    return InputError(
        f"{source} needs the columns {wanted} (found: {shown_names(columns)}). Name yours with "
        f"{flags}."
    )
