"""Has torch's threads sleep while they wait for each other, if another program needs the cores.

By default they spin, which is quickest on an idle machine. On a busy one, a spinning thread keeps
the awaited one from running. Fewer threads would help too, but would change a run's rounding.
"""

import os
import time
from pathlib import Path

_STAT = Path("/proc/stat")
_LOOK = 0.08  # seconds: Linux counts in hundredths


def share_busy_cores() -> None:
    """Call it before torch is imported, which is when OpenMP reads its settings."""
    if {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys() or not os.access(_STAT, os.R_OK):
        return
    before = _busy_seconds()
    time.sleep(_LOOK)
    if _busy_seconds() - before > _LOOK / 2:
        os.environ["OMP_WAIT_POLICY"] = "passive"


def _busy_seconds() -> float:
    """So far, in user and system mode, of the cores that this process may use."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in _STAT.read_text("ascii").splitlines())
    ticks = sum(int(x) for name, *counts in rows if name in ours for x in counts[:3])
    return ticks / os.sysconf("SC_CLK_TCK")
