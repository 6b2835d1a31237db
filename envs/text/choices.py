"""A list of legal replies, as the tokens that may come next."""

from collections import defaultdict
from collections.abc import Mapping

from ppo_gym.errors import InputError, excerpt


class Choices:
    """A reply is complete once it spells a choice. One that another begins with needs `end` too."""

    def __init__(self, spellings: Mapping[str, list[int]], end: int | None) -> None:
        beginnings = {tuple(ids[:n]) for ids in spellings.values() for n in range(len(ids))}
        self._texts: dict[tuple[int, ...], str] = {}
        self._next: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for text, ids in spellings.items():
            if tuple(ids) in beginnings or not ids:
                if end is None:
                    raise InputError(
                        f"Another legal reply begins with {excerpt(text)}, and there is no end "
                        "token to tell them apart. Reword one."
                    )
                ids = [*ids, end]
            if (other := self._texts.setdefault(tuple(ids), text)) != text:
                raise InputError(
                    f"The legal replies {excerpt(other)} and {excerpt(text)} are the same tokens "
                    "to this model. Reword one."
                )
            for n, token in enumerate(ids):
                if token not in self._next[tuple(ids[:n])]:
                    self._next[tuple(ids[:n])].append(token)
        self.longest = max(map(len, self._texts))

    def allowed(self, reply: list[int]) -> list[int]:
        return self._next.get(tuple(reply), [])

    def spelled_by(self, reply: list[int]) -> str | None:
        return self._texts.get(tuple(reply))
