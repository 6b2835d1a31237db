"""The chat templates that trl ships, read from the installed package.

Each gets a tokenizer of bytes and of its own markup.
"""

import importlib.util
import re
from functools import cache
from pathlib import Path

from helpers import byte_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(x.stem for x in FOLDER.glob("*.jinja") if not re.search(r"training|_v\d+$", x.stem))
MARKUP = re.compile(r"<[\w|/\uff5c\u2581]+>|\[/?[A-Z_]+\]")

SYSTEM = {"role": "system", "content": "SYSTEM-TEXT"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "rain", "description": "TOOL-TEXT", "parameters": PARAMETERS},
    }
]
FUNCTION = {"name": "rain", "arguments": {"city": "REPLY-0"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcde1234", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "tool_call_id": "abcde1234", "name": "rain", "content": "RESULT-TEXT"}


def chat_of(turns, system=False, tools=False):
    messages = [SYSTEM] if system else []
    for turn in range(1, turns + 1):
        messages.append({"role": "user", "content": f"USER-TEXT-{turn}"})
        messages += [CALL, RESULT] if tools and turn == 1 else []
        messages.append({"role": "assistant", "content": f"REPLY-{turn}"})
    return messages


@cache
def tokenizer_for(name):
    tokenizer = byte_tokenizer(bos_token="<bos>")
    tokenizer.name_or_path = ""
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    texts = [tokenizer.chat_template, expected(tokenizer, chat_of(2), add_generation_prompt=False)]
    tokenizer.add_tokens(sorted(set(MARKUP.findall("".join(texts)))), special_tokens=True)
    return tokenizer


def expected(tokenizer, messages, add_generation_prompt=True, tools=None, **options):
    """Some templates take content only as a list of parts."""
    options |= {"tokenize": False, "add_generation_prompt": add_generation_prompt, "tools": tools}
    parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
    for form in (messages, parts):
        try:
            if "USER-TEXT-1" in (text := tokenizer.apply_chat_template(form, **options)):
                return text
        except Exception:
            continue
    return ""
