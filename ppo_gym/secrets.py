"""Decides what is secret: a value by its name, and the credentials in a URL.

`redacted` takes secrets out of settings, and remembers them. `hidden` then takes them out of any
text, such as an error in which a library quotes its arguments.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

MARKER = "<secret>"

_ANYWHERE = re.compile(
    r"password|passwd|passphrase|secret|credential|authorization|api_?key|cookie"
)
_LAST_WORD = re.compile(
    r"(^|_)(\w*token|keys?|\w*(access|private)key|auth|bearer|jwt|pat|pass|pw|pwd|sig|signature)$"
)
# A key of a dict, a token of a vocabulary, and the like.
_HARMLESS = re.compile(
    r"(^|_)(obs|observation|action|reward|state|goal|info|image|pixels?|mask|sort|answer|question"
    r"|prompt|text|label|column|input|output|target|feature|door)_keys?$"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|start|stop|end|special|image|think|per)_token$"
)
_USER = re.compile(r"(?<=://)(?:[^/\s:]*:)?(?P<value>[^/\s]+)@")
_URL = re.compile(r"://[^\s'\"]+")
_NAME = re.compile(r"""(?<![\w/\\-])(?P<name>[\w-]+)["']?(?: ?= ?|: |:(?=["']))""")
_VALUE = re.compile(
    r"""(["'])(?P<quoted>(?:\\.|(?!\1).)*)\1|(?P<bare>(?:Bearer |Basic )?[^\s&;,)"']+)"""
)
_SHORTEST = 6  # characters. Anything shorter turns up in ordinary text by chance.

_known: set[str] = set()


def is_secret_name(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower().rstrip("_0123456789")
    return bool(_ANYWHERE.search(words) or _LAST_WORD.search(words)) and not _HARMLESS.search(words)


def redacted(value: Any, is_secret: bool = False) -> Any:
    """Settings, at any depth, with `MARKER` in place of each secret."""
    if isinstance(value, Mapping):
        return {k: redacted(x, is_secret or is_secret_name(k)) for k, x in value.items()}
    if isinstance(value, list | tuple):
        is_pair = len(value) == 2 and str(value[0]).lower() in ("authorization", "x-api-key")
        return [redacted(x, is_secret or (is_pair and i == 1)) for i, x in enumerate(value)]
    if is_secret and _could_be_secret(value):
        return _remember(str(value))
    if isinstance(value, str) and not os.path.exists(value):
        return _without_named_values(_USER.sub(_without_password, value))
    return value


def hidden(text: str) -> str:
    """Free text, without the secrets that were seen so far, or the credentials in its URLs."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MARKER)
    return _URL.sub(lambda url: redacted(url[0]), text)


@contextmanager
def hidden_in_errors() -> Iterator[None]:
    """A traceback prints the message of every error in the chain, and not only ours."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            link.args = tuple(x if hidden(str(x)) == str(x) else hidden(str(x)) for x in link.args)
            link = link.__cause__ or link.__context__
        raise


def _could_be_secret(value: object) -> bool:
    """A switch or a small number is a setting under any name, as in has_key=True."""
    if isinstance(value, int | float):
        return abs(value) >= 1000
    return isinstance(value, str | bytes) and len(value) > 0


def _remember(secret: str) -> str:
    bare = secret.removeprefix("Bearer ").removeprefix("Basic ")
    if len(bare) >= _SHORTEST and bare != MARKER:
        quoted = repr(bare)[1:-1], json.dumps(bare)[1:-1], quote(bare, "", errors="replace")
        _known.update((bare, unquote(bare), *quoted))
    return MARKER


def _without_password(user: re.Match[str]) -> str:
    """A user's name that stands alone is a token."""
    return f"{user[0][: user.start('value') - user.start()]}{_remember(user['value'])}@"


def _without_named_values(text: str) -> str:
    """As in a URL's query, a header, a connection string or a wrapper's arguments."""
    parts, done = [], 0
    for name in _NAME.finditer(text):
        is_secret = name.start() >= done and is_secret_name(name["name"])
        if is_secret and (value := _VALUE.match(text, name.end())):
            group = "bare" if value["bare"] else "quoted"
            if not re.fullmatch(r"|True|False|None|\d{1,3}", value[group]):
                parts += [text[done : value.start(group)], _remember(value[group])]
                done = value.end(group)
    return "".join(parts) + text[done:]
