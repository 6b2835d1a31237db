"""The command has torch's threads sleep only where another program is using the cores."""

import os

import pytest

from ppo_gym.distributed import cores

pytestmark = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity"), reason="reads Linux's account"
)


@pytest.mark.parametrize(
    ("busy_core", "own", "expected"),
    [(None, None, None), (1, None, "passive"), (2, None, None), (1, "active", "active")],
)
def test_only_our_busy_cores_count_and_the_user_s_choice_stays(
    busy_core, own, expected, monkeypatch, tmp_path
):
    def account(ticks):
        user = [100 + ticks * (core == busy_core) for core in range(3)]
        rows = [f"cpu{core} {x} 0 5 {900 + ticks} 0" for core, x in enumerate(user)]
        lines = [f"cpu {sum(user)} 0 15 0 0", *rows, "ctxt 1"]
        (tmp_path / "stat").write_text("\n".join(lines), "ascii")

    account(0)
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": own} if own else {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(cores, "_STAT", tmp_path / "stat")
    monkeypatch.setattr(cores.time, "sleep", lambda _: account(8))
    cores.share_busy_cores()
    assert os.environ.get("OMP_WAIT_POLICY") == expected
