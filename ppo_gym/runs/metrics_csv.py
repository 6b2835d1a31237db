"""The curves as a table, with a row for each step and a column for each tag."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from ppo_gym import writing
from ppo_gym.escapes import for_spreadsheet

Row = dict[str, object]


class MetricsCSV:
    """The file is whole after every write. A new tag has it written again, with a wider header."""

    def __init__(self, path: Path, resumed_at: int | None) -> None:
        self._path = path
        self._columns = ["step"]
        self._row: Row = {}  # the last, which more numbers may still join
        self._row_start = 0
        rows = []
        if resumed_at is not None and path.exists():
            rows = [row for row in self._read() if int(str(row["step"])) <= resumed_at]
        if rows:
            self._columns = list(rows[0])
        self._rewrite(rows)

    def write(self, numbers: Mapping[str, float], step: int) -> None:
        cells = {for_spreadsheet(tag): value for tag, value in numbers.items()}
        if new := [tag for tag in cells if tag not in self._columns]:
            self._columns += new
            self._rewrite(self._read())
        if self._row.get("step") != str(step):
            self._row, self._row_start = {"step": str(step)}, self._path.stat().st_size
        self._row |= cells | {"step": str(step)}
        with writing.open_in_place(self._path, "rb+") as file:
            file.seek(self._row_start)
            file.write(self._encoded([self._row]))
            file.truncate()

    def close(self, succeeded: bool) -> None:
        """No file stays open between writes."""

    def _read(self) -> list[Row]:
        text = self._path.read_bytes().decode(errors="replace")
        whole_lines = text[: text.rfind("\n") + 1]  # a kill may have cut the last
        return [dict(row) for row in csv.DictReader(io.StringIO(whole_lines, newline=""))]

    def _rewrite(self, rows: list[Row]) -> None:
        header: Row = {name: name for name in self._columns}
        before_last = self._encoded([header, *rows[:-1]])
        writing.write_bytes(before_last + self._encoded(rows[-1:]), self._path)
        self._row, self._row_start = rows[-1] if rows else {}, len(before_last)

    def _encoded(self, rows: Iterable[Row]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerows(rows)
        return text.getvalue().encode(errors="replace")
