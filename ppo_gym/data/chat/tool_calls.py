"""Tool-call formats and their parsers. `call_detection.py` picks one for a chat template.

JSON between two tags needs no entry in `FAMILIES`: its tags are taken from the template.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import regex
from transformers.utils.chat_parsing import parse_response

from ppo_gym import limits
from ppo_gym.data.chat.messages import Message, Tools


@dataclass(frozen=True)
class CallFormat:
    """Regular expressions for the parts of a call, in their order."""

    begins: str
    """Marks the start of a call, anywhere outside the reasoning."""
    head: str = ""
    """What precedes the arguments. The group `name` captures the tool's name. Without that group,
    `arguments` parses whole calls, names included."""
    arguments: str = "json"
    """"json", "python", "gemma", or one argument with the groups `key` and `value`."""
    ends: str = ""


_NAME = r"(?P<name>[^\s<>\[\]{}()\"]+?)"
_KEY = r"(?P<key>[^<>\"\n]+)"


def _value_pattern(closer: str, next_one: str, end: str) -> str:
    """The regex for an argument's value. A closing tag ends it only if the next argument or the
    call's end follows. A value that runs into the next argument does not match."""
    return rf"(?P<value>(?:(?!{next_one}).)*?){closer}(?=\s*(?:{next_one}|{end}))"


_BAR = "\uff5c"  # DeepSeek's full-width vertical bar
_DEEPSEEK = f"<{_BAR}tool\u2581{{}}{_BAR}>".format
_DSML = f"{_BAR}DSML{_BAR} ?"
_HARMONY = r"(?:<\|end\|>)?(?:<\|start\|>assistant)?"
_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_FUNCTION_TAG = CallFormat(begins="<function=", head=f"{_NAME}>", ends="</function>")

# A family is several formats that one model may write.
FAMILIES: dict[str, tuple[CallFormat, ...]] = {
    "Qwen3-Coder, Qwen3.5, Nemotron 3": (
        CallFormat(
            begins=r"<(?:\w+:)?tool_call>",
            head=rf"\s*<function={_NAME}>",
            arguments=rf"<parameter={_KEY}>\n?"
            + _value_pattern(r"\n?</parameter>", "<parameter=", "</function>"),
            ends=r"</function>\s*</(?:\w+:)?tool_call>",
        ),
    ),
    "Seed, which puts no line feeds around a value": (
        CallFormat(
            begins=r"<(?:\w+:)?tool_call>",
            head=rf"\s*<function={_NAME}>",
            arguments=f"<parameter={_KEY}>"
            + _value_pattern("</parameter>", "<parameter=", "</function>"),
            ends=r"</function>\s*</(?:\w+:)?tool_call>",
        ),
    ),
    "GLM, Laguna, Ling, Hunyuan": (
        CallFormat(
            begins=r"(?:<tool_calls:\w+>\s*)?<tool_call(?::\w+)?>",
            head=rf"\s*{_NAME}(?:<tool_sep:\w+>)?(?=\s*<)",
            arguments=rf"(?:<tool_sep:\w+>\s*)?<arg_key(?::\w+)?>{_KEY}</arg_key(?::\w+)?>\s*"
            + r"<arg_value(?::\w+)?>"
            + _value_pattern(r"</arg_value(?::\w+)?>", "<arg_key", "</tool_call"),
            ends=r"</tool_call(?::\w+)?>(?:\s*</tool_calls:\w+>)?",
        ),
    ),
    "DeepSeek V3, R1, V3.1": (
        CallFormat(
            begins=rf"{_DEEPSEEK('calls▁begin')}|(?={_DEEPSEEK('call▁begin')})",
            head=rf"\s*{_DEEPSEEK('call▁begin')}(?:function{_DEEPSEEK('sep')}(?=[^\s{{]))?"
            rf"{_NAME}(?:{_DEEPSEEK('sep')}|\s*```json)",
            ends=rf"(?:```)?\s*{_DEEPSEEK('call▁end')}(?:\s*{_DEEPSEEK('calls▁end')})?",
        ),
    ),
    "DeepSeek V3.2, V4": (
        CallFormat(
            begins=rf"<{_DSML}\w*calls>|(?=<{_DSML}invoke)",
            head=rf'\s*<{_DSML}invoke name="{_NAME}">',
            arguments=rf'<{_DSML}parameter name="{_KEY}" '
            + 'string="(?:(?P<text>true)|(?P<json>false))">'
            + _value_pattern(f"</{_DSML}parameter>", f"<{_DSML}parameter", f"</{_DSML}"),
            ends=rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
        ),
    ),
    "Kimi K2": (
        CallFormat(
            begins=r"<\|tool_calls_section_begin\|>|(?=<\|tool_call_begin\|>)",
            head=rf"\s*<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d+\s*"
            r"<\|tool_call_argument_begin\|>",
            ends=r"<\|tool_call_end\|>(?:\s*<\|tool_calls_section_end\|>)?",
        ),
    ),
    "Kimi K3": (
        CallFormat(
            begins=r"(?:(?:<\|close\|>response<\|sep\|>)?<\|open\|>tools<\|sep\|>)?<\|open\|>call ",
            head=rf'tool="{_NAME}"[^<]*<\|sep\|>',
            arguments=rf'<\|open\|>argument key="{_KEY}" type="(?:(?P<text>string)|(?P<json>\w+))"'
            + r"<\|sep\|>"
            + _value_pattern(
                r"<\|close\|>argument<\|sep\|>", r"<\|open\|>argument", r"<\|close\|>call"
            ),
            ends=r"<\|close\|>call<\|sep\|>(?:<\|close\|>(?:tools|message)<\|sep\|>)*",
        ),
    ),
    "Mistral, Devstral": (
        CallFormat(
            begins=r"\[TOOL_CALLS\]",
            head=rf"\s*{_NAME}(?:\[CALL_ID\](?P<id>\w+))?(?:\[ARGS\]|(?=\{{))",
        ),
    ),
    "gpt-oss": (
        CallFormat(
            begins=rf"{_HARMONY}(?:{_CHANNEL} to=|(?<![^>\s]) ?to=(?=[^\s<]+{_CHANNEL}))",
            head=rf"(?:functions\.)?{_NAME}(?:{_CHANNEL})?(?:\s+|\s*<\|constrain\|>\s*)?"
            r"(?:(?<=[\s>])\w+)?<\|message\|>",
        ),
    ),
    "Gemma 4": (
        CallFormat(
            begins=r"<\|tool_call>",
            head=rf"call:{_NAME}(?=\{{)",
            arguments="gemma",
            ends=r"<tool_call\|>",
        ),
    ),
    "Llama 3": (
        # A call in JSON begins the reply, and an answer in JSON has no arguments.
        CallFormat(
            begins=r"\A\s*(?:<\|\w+\|>\s*)?(?=\[?\s*\{\s*"
            r'(?:"type":\s*"function",\s*)?(?:"function":\s*\{\s*)?'
            r'(?:"name":\s*"[^"]*",\s*"(?:parameters|arguments)"|"(?:parameters|arguments)".*"name"))'
        ),
        _FUNCTION_TAG,
        CallFormat(begins=r"<\|python_tag\|>(?=\[?[\w.]+\()", arguments="python"),
        CallFormat(begins=r"\A\s*(?=\[\w+\((?:\w+=.*)?\)\]\s*(?:<\S+>)?\Z)", arguments="python"),
    ),
    "Functionary 3.1": (_FUNCTION_TAG,),
    "Command R": (CallFormat(begins=r"Action:\s*```json", ends="```"),),
    "LFM2": (
        CallFormat(
            begins=r"<\|tool_call_start\|>", arguments="python", ends=r"<\|tool_call_end\|>"
        ),
    ),
    "OLMo 3": (
        CallFormat(begins="<function_calls>", arguments="python", ends="</function_calls>"),
    ),
    "MiniMax M2, Muse": (
        CallFormat(
            begins=r"(?:(?:<\|eom\|>)?(?:<\|start\|>assistant)? to=[^\s<]+<\|message\|>)?"
            r"<\w+:(?:tool_call|function_calls)>|(?=<(?:\w+:)?invoke name=)",
            head=rf'\s*<(?:\w+:)?invoke name="{_NAME}">',
            arguments=rf'<(?:\w+:)?parameter name="{_KEY}">'
            + _value_pattern(
                r"</(?:\w+:)?parameter>", r"<(?:\w+:)?parameter ", r"</(?:\w+:)?invoke>"
            ),
            ends=r"</(?:\w+:)?invoke>(?:\s*</\w+:(?:tool_call|function_calls)>)?",
        ),
    ),
    "MiniCPM": (
        CallFormat(
            begins='<function name="',
            head=f'{_NAME}">',
            arguments=rf'<param name="{_KEY}">(?:<!\[CDATA\[)?'
            + _value_pattern(r"(?:\]\]>)?</param>", "<param ", "</function>"),
            ends="</function>",
        ),
    ),
    "Inkling": (
        CallFormat(
            begins=r"(?:(?:(?:<\|end_message\|>)?<\|message_model\|>|\A)[\w.-]*)?"
            r"<\|content_invoke_tool_json\|>",
            ends=r"(?=<\|end_message\|>)",
        ),
    ),
    "Solar": (
        CallFormat(
            begins=r"(?:(?:<\|end\|>)?(?:<\|begin\|>assistant)?<\|tool_calls\|>)?<\|tool_call:begin\|>",
            head=rf"(?P<id>[\w-]*)<\|tool_call:name\|>{_NAME}<\|tool_call:args\|>",
            ends=r"<\|tool_call:end\|>",
        ),
    ),
}


# Models write raw line feeds in JSON strings, and inference servers accept them.
_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_BETWEEN_OBJECTS = re.compile(r"\s*[;,]?\s*(?=\{)")
_GEMMA_STRING = r'<\|"\|>(.*?)<\|"\|>'
_GEMMA_OBJECT = regex.compile(rf"(?s)(\{{(?:{_GEMMA_STRING}|[^{{}}<]|(?1))*+\}})")
_GEMMA_TEXT = re.compile(rf"(?s){_GEMMA_STRING}|(?<=[{{,\s])([^\s{{}}\[\],:<]++)(?=\s*:)")
_BRACKETS = regex.compile(
    r"""(?s)\s*(?:[\w.]+|(?=\[))([(\[](?:'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[^()\[\]'"]|(?1))*+[)\]])"""
)
_CONSTANTS = {"true": True, "false": False, "null": None}


class CallParser(Protocol):
    begins: regex.Pattern[str]

    def read(self, begun: regex.Match[str], tools: Tools, end: str) -> tuple[list[Message], int]:
        """Parses the calls at a match of `begins`, and returns them with their end position. Raises
        if they are malformed or truncated. `end` is the reply's end token, or "" if the reply was
        truncated."""


class FormatParser:
    """Parses the calls of one `CallFormat`."""

    def __init__(self, form: CallFormat) -> None:
        self.begins = regex.compile(form.begins, regex.DOTALL)
        self._head = regex.compile(form.head, regex.DOTALL)
        self._argument = regex.compile(form.arguments, regex.DOTALL)
        self._ends = regex.compile(rf"\s*(?:{form.ends})")
        self._kind = form.arguments

    def read(self, begun: regex.Match[str], tools: Tools, end: str) -> tuple[list[Message], int]:
        text = begun.string
        head = _required(self._head.match(text, begun.end()))
        named = head.groupdict()
        position = _required(_SPACE.match(text, head.end())).end()
        if self._kind == "python":
            calls, position = _python_calls(text, position)
        elif "name" not in named:
            calls, position = _json_calls(text, position)
        else:
            arguments, position = self._arguments(
                text, position, _argument_types(tools, named["name"])
            )
            calls = [_call(named["name"], arguments, named.get("id"))]
        if closed := self._ends.match(text, position):
            return calls, closed.end()
        # Whole JSON needs no closing tag, if the model itself ended its reply there.
        _required(self._kind == "json" and end and text[position:].strip() == end)
        return calls, position

    def _arguments(self, text: str, position: int, types: Mapping[str, str]) -> tuple[object, int]:
        if self._kind == "json":
            return _JSON.raw_decode(text, position)
        if self._kind == "gemma":
            found = _required(_GEMMA_OBJECT.match(text, position))
            quoted = _GEMMA_TEXT.sub(_quoted, found[0])
            return _JSON.decode(quoted), found.end()
        arguments = {}
        while found := self._argument.match(text, position):
            groups = found.groupdict()
            key, value = groups["key"].strip(), groups["value"]
            is_text = groups.get("text") or "string" in types.get(key, "string")
            arguments[key] = _literal(value) if groups.get("json") or not is_text else value
            position = _required(_SPACE.match(text, found.end())).end()
        return arguments, position


class ResponseTemplateParser:
    """Parses calls with a transformers response template. transformers would accept a truncated
    call, so this finds the call's end first."""

    def __init__(self, template: Mapping[str, Any]) -> None:
        field = dict(template["fields"]["tool_calls"])
        self.begins, self._ends = anchor(field, "open"), anchor(field, "close")
        field.pop("close", None)
        field.pop("close_pattern", None)
        self._template = {"start_anchor": "\0", "fields": {"tool_calls": field}}

    def read(self, begun: regex.Match[str], tools: Tools, end: str) -> tuple[list[Message], int]:
        text = begun.string
        for closed in self._ends.finditer(text, begun.end()):
            if closed.start() == len(text) and not end:
                break
            with suppress(ValueError):  # that closing tag may be inside a string
                region = text[begun.start() : closed.start()].removesuffix(end)
                found = parse_response(region, self._template, prefix="", tools=list(tools))
                return list(_calls_in(found["tool_calls"])), closed.end()
        raise ValueError("The call has no end.")


def anchor(field: Mapping[str, Any], side: str) -> regex.Pattern[str]:
    """The regex for the "open" or "close" side of a response template's field."""
    texts = field.get(side, [])
    literal = "|".join(map(regex.escape, [texts] if isinstance(texts, str) else texts))
    return regex.compile(field.get(f"{side}_pattern") or literal or r"\Z", regex.DOTALL)


def _json_calls(text: str, position: int) -> tuple[list[Message], int]:
    """Parses a JSON list of calls, or several JSON objects in a row."""
    value, position = _JSON.raw_decode(text, position)
    values = [value]
    while more := _BETWEEN_OBJECTS.match(text, position):
        value, position = _JSON.raw_decode(text, more.end())
        values.append(value)
    return _required(list(_calls_in(values))), position


def _calls_in(value: Any) -> Iterator[Message]:
    """Yields the calls in parsed JSON, accepting the key names of various models."""
    match value:
        case list():
            for item in value:
                yield from _calls_in(item)
        case {"function": dict(function)}:
            yield from _calls_in({"id": value.get("id")} | function)
        case {"name": name} | {"tool_name": name}:
            given = [value[key] for key in ("arguments", "parameters", "args") if key in value]
            yield _call(name, given[0] if given else {}, value.get("id"))
        case _:
            [(name, arguments)] = value.items()
            yield _call(name, _required(name not in ("arguments", "parameters")) and arguments)


def _python_calls(text: str, position: int) -> tuple[list[Message], int]:
    """Parses `[f(x=1), g()]`, or one call per line. Nothing is executed."""
    calls = []
    while found := _BRACKETS.match(text, position):
        parsed = ast.parse(_with_escaped_line_ends(found[0].strip()), mode="eval").body
        for node in parsed.elts if isinstance(parsed, ast.List) else [parsed]:
            if not isinstance(node, ast.Call) or node.args or not all(x.arg for x in node.keywords):
                raise ValueError("A call names each of its arguments.")
            arguments = {x.arg: _constant(x.value) for x in node.keywords}
            calls.append(_call(ast.unparse(node.func).removesuffix(".call"), arguments))
        position = found.end()
    return _required(calls), position


def _with_escaped_line_ends(source: str) -> str:
    """Escapes raw line ends in string literals, which some templates write and Python rejects."""
    strings = r"""(?s)'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
    return re.sub(strings, lambda x: x[0].replace("\n", r"\n").replace("\r", r"\r"), source)


def _constant(node: ast.expr) -> object:
    """Evaluates a Python literal that may also contain JSON's true, false and null."""

    class Names(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(_CONSTANTS[name.id])

    return ast.literal_eval(Names().visit(node))


def _literal(text: str) -> object:
    """Parses a non-string argument as JSON or Python. If both fail, it stays text."""
    with suppress(ValueError):
        return _JSON.decode(text)
    with suppress(ValueError, SyntaxError, KeyError, TypeError):
        return _constant(ast.parse(text.strip(), mode="eval").body)
    return text


def _quoted(found: re.Match[str]) -> str:
    return json.dumps(found[2] if found[1] is None else found[1])


def _argument_types(tools: Tools, name: str) -> dict[str, str]:
    """Maps each argument of a tool to a string that contains its JSON schema types."""
    schemas = [
        x["function"].get("parameters") or {} for x in tools if x["function"]["name"] == name
    ]
    return {
        key: str(schema.get("type") or [x.get("type") for x in schema.get("anyOf", ())] or "string")
        for parameters in schemas
        for key, schema in parameters.get("properties", {}).items()
    }


def _call(name: object, arguments: object, call_id: object = None) -> Message:
    if isinstance(arguments, str):  # OpenAI's API encodes them as a JSON string
        arguments = _JSON.decode(arguments)
    arguments = {} if arguments is None else arguments
    _required(name and isinstance(name, str) and isinstance(arguments, dict))
    _required(_depth(json.loads(json.dumps(arguments))) <= limits.NESTING.most)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | ({"id": call_id} if call_id and isinstance(call_id, str) else {})


def _depth(value: object) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0


def _required(value: Any) -> Any:
    if not value:
        raise ValueError("The call is not well formed.")
    return value
