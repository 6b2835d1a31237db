"""The formats in which models write tool calls, as data for `tool_calls.py`.

A template gets the format that reads back the calls which it renders. Plain JSON between two tags
needs no row here: its tags are taken from the template.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """Regular expressions for the parts of a call, in their order."""

    begins: str
    """Wherever this stands outside the reasoning, the model has begun a call."""
    head: str = ""
    """What comes before the arguments. Its group `name` is the tool's. Without that group, the
    arguments are whole calls with their names."""
    arguments: str = "json"
    """"json", "python", "gemma", or one argument with the groups `key` and `value`."""
    ends: str = ""


_NAME = r"(?P<name>[^\s<>\[\]{}()\"]+?)"
_KEY = r"(?P<key>[^<>\"\n]+)"


def _value(closer: str, next_one: str, end: str) -> str:
    """A closing tag inside a value is text, unless the next argument or the call's end follows. A
    value that runs into the next argument lacks its closing tag."""
    return rf"(?P<value>(?:(?!{next_one}).)*?){closer}(?=\s*(?:{next_one}|{end}))"


_BAR = "\uff5c"  # DeepSeek's, which is not ASCII's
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
            + _value(r"\n?</parameter>", "<parameter=", "</function>"),
            ends=r"</function>\s*</(?:\w+:)?tool_call>",
        ),
    ),
    "Seed, which puts no line feeds around a value": (
        CallFormat(
            begins=r"<(?:\w+:)?tool_call>",
            head=rf"\s*<function={_NAME}>",
            arguments=f"<parameter={_KEY}>" + _value("</parameter>", "<parameter=", "</function>"),
            ends=r"</function>\s*</(?:\w+:)?tool_call>",
        ),
    ),
    "GLM, Laguna, Ling, Hunyuan": (
        CallFormat(
            begins=r"(?:<tool_calls:\w+>\s*)?<tool_call(?::\w+)?>",
            head=rf"\s*{_NAME}(?:<tool_sep:\w+>)?(?=\s*<)",
            arguments=rf"(?:<tool_sep:\w+>\s*)?<arg_key(?::\w+)?>{_KEY}</arg_key(?::\w+)?>\s*"
            + r"<arg_value(?::\w+)?>"
            + _value(r"</arg_value(?::\w+)?>", "<arg_key", "</tool_call"),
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
            + _value(f"</{_DSML}parameter>", f"<{_DSML}parameter", f"</{_DSML}"),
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
            + _value(r"<\|close\|>argument<\|sep\|>", r"<\|open\|>argument", r"<\|close\|>call"),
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
            + _value(r"</(?:\w+:)?parameter>", r"<(?:\w+:)?parameter ", r"</(?:\w+:)?invoke>"),
            ends=r"</(?:\w+:)?invoke>(?:\s*</\w+:(?:tool_call|function_calls)>)?",
        ),
    ),
    "MiniCPM": (
        CallFormat(
            begins='<function name="',
            head=f'{_NAME}">',
            arguments=rf'<param name="{_KEY}">(?:<!\[CDATA\[)?'
            + _value(r"(?:\]\]>)?</param>", "<param ", "</function>"),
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
