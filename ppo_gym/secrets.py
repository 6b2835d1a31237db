"""Decides what is secret: a value by its name, and the credentials in a URL.

`redacted` takes secrets out of settings, and remembers them. `hidden` then takes them out of any
text, such as an error in which a library quotes its arguments.
"""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote

MARKER = "<secret>"

_SECRET = re.compile(
    r"password|passwd|passphrase|secret|credential|authorization|cookie"
    r"|(api|access|private|licen[cs]e|auth|client|service|signing|openai|anthropic)_?(key|token)"
    r"|(^|_)(creds|auth|bearer|jwt|pwd?)$|^(hf_)?token$"
)
# These are also the names of ordinary settings, so their values decide.
_MAY_BE_SECRET = re.compile(r"(^|_)token_|(token|(^|_)(keys?|pat|pass|sig|signature))$")
_HARMLESS = re.compile(
    r"(^|_)(obs|observation|action|reward|state|goal|info|image|pixels?|mask|filter)_keys?$"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|start|stop|end|special|image|think)_token$"
)
_ORDINARY = re.compile(r".{0,5}|\d{1,6}|[a-z]{1,12}([_./][a-z]{1,12})*(_?\d{1,2})?|<[^>]*>")

_USER = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)(?P<password>\S{1,512})|[^/\s]{1,512})@")
_URL = re.compile(r"://[^\s'\"]+")
_NAME = re.compile(
    r"""(?<![\w/\\-])(?:(?P<name>[\w-]+)["']?(?: ?= ?|: |:(?=["']))|--(?P<flag>[\w-]+) )"""
)
_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_VALUE = re.compile(
    rf"""b?(?:{_STRING})|[(\[{{](?:{_STRING}|[^'"()\[\]{{}}])*[)\]}}]"""
    r"""|(?:Bearer |Basic )?(?:[^\s&;,)"']|,(?![\w-]+=|\s|$))+"""
)
_SHORTEST = 6  # characters. Anything shorter turns up in ordinary text by chance.

_known: set[str] = set()


def is_secret(name: object, value: object) -> bool:
    """A switch or a small number is a setting under any name, as in has_password=True."""
    if isinstance(value, Mapping | list | tuple):
        return any(
            is_secret(name, x) for x in (value.values() if isinstance(value, Mapping) else value)
        )
    if isinstance(value, int | float) and abs(value) < 1000:
        return False
    if not isinstance(value, str | bytes | int | float) or not value:
        return False
    words = _words(name)
    if _SECRET.search(words):
        return True
    may_be = _MAY_BE_SECRET.search(words) and not _HARMLESS.search(words)
    return bool(may_be) and not _ORDINARY.fullmatch(str(value))


def redacted(value: Any, names: tuple[object, ...] = ()) -> Any:
    """Settings, at any depth, with `MARKER` in place of each secret. `names` lead to the value."""
    if isinstance(value, Mapping):
        return {key: redacted(item, (*names, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):  # a header or a flag may stand before its value
        before = [x if re.match(r"(?i)--|authorization$|x-", str(x)) else "" for x in ("", *value)]
        return [redacted(item, (*names, name)) for item, name in zip(value, before, strict=False)]
    if any(is_secret(name, value) for name in names):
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


def _words(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower().strip("_0123456789")


def _remember(secret: str) -> str:
    bare = secret.removeprefix("Bearer ").removeprefix("Basic ")
    if len(bare) >= _SHORTEST and bare != MARKER:
        quoted = repr(bare)[1:-1], json.dumps(bare)[1:-1], quote(bare, "", errors="replace")
        _known.update((bare, unquote(bare), *quoted))
    return MARKER


def _without_password(user: re.Match[str]) -> str:
    """A user's name that stands alone is a token."""
    secret = user["password"] or user[0][:-1]
    return f"{user[0][: -len(secret) - 1]}{_remember(secret)}@"


def _without_named_values(text: str) -> str:
    """As in a URL's query, a header, a connection string, a command or a wrapper's arguments."""
    parts, done = [], 0
    for named in _NAME.finditer(text):
        if named.start() >= done and (found := _VALUE.match(text, named.end())):
            name, value = named["name"] or named["flag"], _literal(found[0])
            in_query = text[named.start() - 1] in "?&" and _MAY_BE_SECRET.search(_words(name))
            if is_secret("secret" if in_query else name, value):
                redacted(value, ("secret",))  # to remember it
                is_literal = found[0][-1] in "'\")]}"
                parts += [text[done : found.start()], repr(MARKER) if is_literal else MARKER]
                done = found.end()
    return "".join(parts) + text[done:]


def _literal(text: str) -> object:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if re.fullmatch(r"""(?s)b?['"(\[{].*|True|False|None|[1-9]\d*|0""", text):
            return ast.literal_eval(text)
    return text
