"""Small tasks with a checkable answer, generated from a seed. Each is a `Dialogue`.

They match strictly, because PPO finds whatever a lenient checker lets through.
"""

import re
from collections.abc import Iterable

import numpy as np

_FIELDS = {
    "name": "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Maria Noah Olga Paul",
    "city": "Paris Rome Tokyo Cairo Berlin Madrid Dublin Boston Sydney Vienna Oslo Lima Delhi",
    "color": "red blue green yellow purple orange brown black white pink gray silver gold",
    "pet": "dog cat rabbit horse parrot turtle goat mouse lizard duck pig frog snake",
    "job": "baker nurse pilot farmer teacher lawyer driver singer painter doctor chef judge",
    "food": "rice bread soup pasta cheese salad pizza beans fish cake corn eggs honey",
}
_WORDS = " ".join(_FIELDS[key] for key in ("color", "pet", "job", "food")).split()


class Fields:
    """One turn: name one of three shuffled fields. A guess among the three gets a third."""

    def start(self, rng: np.random.Generator) -> str:
        keys = rng.choice(list(_FIELDS), 3, replace=False)
        record = {key: rng.choice(_FIELDS[key].split()) for key in keys}
        asked = rng.choice(keys)
        self.answer = record[asked]
        lines = "\n".join(f"{key}: {value}" for key, value in record.items())
        return f"{lines}\nWhat is the {asked}? Answer in one word."

    def respond(self, reply: str) -> tuple[None, float]:
        return None, float(reply.strip() == self.answer)


class Lookup:
    """Two turns: look a person up in a directory, then say the password that it gave.

    A reply must mention exactly one user, and then exactly one of the 51 possible passwords. The
    right look-up pays 0.25 and the right password 0.75, so a policy that ignores the directory's
    answer gets at most 0.25 + 0.75 / 51 = 0.265.
    """

    def start(self, rng: np.random.Generator) -> str:
        names = rng.choice(_FIELDS["name"].split(), 3, replace=False)
        self.directory = dict(zip(names, rng.choice(_WORDS, 3), strict=True))
        self.wanted = rng.choice(names)
        self.looked_up = False
        users = ", ".join(names)
        return f"Users: {users}. We need {self.wanted}'s password. Name the user to look up."

    def respond(self, reply: str) -> tuple[str | None, float]:
        if self.looked_up:
            password = _only_mention(reply.lower(), _WORDS)
            return None, 0.75 * (password == self.directory[self.wanted])
        name = _only_mention(reply, self.directory)
        if name is None:
            return None, 0.0
        self.looked_up = True
        return f"password: {self.directory[name]}\nRepeat it.", 0.25 * (name == self.wanted)


def _only_mention(reply: str, candidates: Iterable[str]) -> str | None:
    mentioned = set(re.findall(r"[A-Za-z]+", reply)).intersection(candidates)
    return mentioned.pop() if len(mentioned) == 1 else None
