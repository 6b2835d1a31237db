"""Options for reading data."""

import io
from dataclasses import dataclass

from ppo_gym.errors import InputError, excerpt, name_and_flag

# The version of the rules for reading and splitting data. A saved run keeps the one it began with.
DATA_VERSION = 2


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None  # of text files. None detects it
    version: int = DATA_VERSION

    def __post_init__(self) -> None:
        if self.version not in (1, DATA_VERSION):
            raise InputError(f"There is no data_version {excerpt(self.version)}. Leave it out.")
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"There is no text encoding {excerpt(self.encoding)}. Set "
                f"{name_and_flag('encoding')} to a name such as utf-8, cp1251 or shift_jis."
            ) from None


DEFAULTS = ReadOptions()
