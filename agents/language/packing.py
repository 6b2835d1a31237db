"""Lays token sequences end to end, without padding, and with a start that they share only once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_SHARE = 1 / 8  # of a sequence. Sharing less does not pay for the mask that it needs.


class Run(NamedTuple):
    """The end of one sequence, from `start` on: the part that no other has brought."""

    sequence: int
    start: int
    length: int
    offset: int  # among the packed tokens


class Packing:
    """Of each sequence's tokens after the first `known`, which a cache holds already."""

    def __init__(self, sequences: Sequence[np.ndarray], known: Sequence[int] | None = None) -> None:
        known = known or [0] * len(sequences)
        self.runs: list[Run] = []
        # For each sequence: where each of its new tokens is among the packed ones.
        self.index = [np.empty(0, int)] * len(sequences)
        total, last = 0, None
        # Sorted, a sequence shares the most with the one before it.
        for row in sorted(range(len(sequences)), key=lambda i: (known[i], sequences[i].tobytes())):
            tokens, start, borrowed = sequences[row], known[row], np.empty(0, int)
            if last is not None and known[last] == start:
                shared = common_length(tokens, sequences[last]) - start
                if shared >= _LEAST_SHARE * (len(tokens) - start):
                    start, borrowed = start + shared, self.index[last][:shared]
            length = len(tokens) - start
            self.index[row] = np.concatenate([borrowed, total + np.arange(length)])
            if length:
                self.runs.append(Run(row, start, length, total))
            total, last = total + length, row
        self.ids = np.concatenate([sequences[x.sequence][x.start :] for x in self.runs])
        self.positions = np.concatenate([x.start + np.arange(x.length) for x in self.runs])

    def runs_of_like_length(self) -> list[list[Run]]:
        groups: list[list[Run]] = []
        for run in sorted(self.runs, key=lambda run: -run.length):
            if not groups or 3 * run.length < 2 * groups[-1][0].length - 16:
                groups.append([])
            groups[-1].append(run)
        return groups


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """`[rows, longest]`, with 0 on the right."""
    table = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
