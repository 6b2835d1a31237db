import csv
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from ppo_gym.analysis.comparison import mean_and_margin
from ppo_gym.cli.main import main

QUICK = "CartPole-v1 --num-iterations 3 --num-envs 4 --eval-episodes 4"


def cleanrl_run(seed, returns, **settings):
    """A folder as CleanRL's ppo.py writes it, with an episode every 100 steps and 2 seconds."""
    settings = {"exp_name": "ppo", "seed": seed, "cuda": True, "env_id": "CartPole-v1", **settings}
    with SummaryWriter(f"cleanrl/CartPole-v1__ppo__{seed}__{len(list(Path().rglob('*')))}") as w:
        rows = "\n".join(f"|{name}|{value}|" for name, value in settings.items())
        w.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
        for number, value in enumerate(returns, 1):
            w.add_scalar("charts/episodic_return", value, 100 * number, time.time() + 2 * number)


def table():
    return list(csv.DictReader(Path("t.csv").read_text("utf-8").splitlines()))


def test_seeds_make_a_run_each_and_are_grouped(cli, refusal):
    printed = cli(f"train --seed 1 2 3 {QUICK} --run-dir runs/a --kl-coef 0.1")
    cli(f"train {QUICK} --seed 4 5 --seed 1 2 --kl-coef 0.2")
    assert "already holds a run" in refusal(f"train {QUICK} --seed 7 3 --run-dir runs/a")
    assert sorted(path.name for path in Path("runs/a").iterdir()) == ["seed1", "seed2", "seed3"]

    shown = cli("compare runs runs/a/seed1 --csv t.csv --plot t.png")
    assert shown.split()[:2] == ["kl_coef", "runs"]
    assert "held-out episodes" in shown
    rows = {row["kl_coef"]: row for row in table()}
    assert {key: row["runs"] for key, row in rows.items()} == {"0.1": "3", "0.2": "2"}
    finals = [float(line.split()[1]) for line in printed.splitlines() if "  after" in line]
    assert len(set(finals)) == 3
    assert float(rows["0.1"]["final_return"]) == pytest.approx(sum(finals) / 3, abs=0.06)
    assert (rows["0.1"]["threshold"], rows["0.1"]["steps_to_threshold"]) == ("475.0", "")
    with Image.open("t.png") as plot:
        assert plot.width > 2 * plot.height  # the second panel has the score against KL
    assert "nothing is overwritten" in refusal("compare runs --plot t.png")


def test_cleanrl_s_runs_are_read(cli):
    for seed, returns in enumerate([[0, 5, 9, 10], [0, 9, 9, 12], [0, 1, 2, 8]]):
        cleanrl_run(seed, returns, gamma=0.98, note="=1+1 $x^$")
    cleanrl_run(1, [0, 0, 0, 1], gamma=0.5, note="plain")
    cli("compare cleanrl --threshold 9 --csv t.csv --plot t.svg")
    good, poor = sorted(table(), key=lambda row: row["gamma"], reverse=True)
    assert (good["final_return"], good["reached"], good["steps_to_threshold"]) == (
        "10.0",
        "2",
        "300",
    )
    assert float(good["ci95"]) == pytest.approx(4.3027 * 2 / 3**0.5, rel=1e-3)
    assert float(good["seconds_to_threshold"]) == pytest.approx(6, abs=1)
    assert good["note"] == "'=1+1 $x^$"
    assert (poor["ci95"], poor["steps_to_threshold"]) == ("", "")


def test_ours_and_cleanrl_s_are_measured_alike(cli):
    cleanrl_run(1, [5, 6], gamma=0.98, learning_rate=0.1)
    cli(f"train {QUICK} --gamma 0.98 --run-dir ours")
    shown = cli("compare cleanrl ours")
    assert shown.split()[:3] == ["library", "learning_rate", "runs"]
    assert "last tenth of training" in shown


def test_a_cut_off_event_file_gives_what_it_has(cli):
    cleanrl_run(1, [1, 2, 3])
    [file] = Path("cleanrl").rglob("events*")
    file.write_bytes(file.read_bytes()[:-9])
    cli("compare cleanrl --csv t.csv")
    assert table()[0]["final_return"] == "2.0"


def test_a_folder_without_runs_is_refused(refusal):
    assert "holds no PPO run" in refusal("compare nowhere")
    assert "holds no PPO run" in refusal("compare .")


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (5, 2.776), (31, 2.042)])
def test_the_interval_is_student_s(count, t):
    samples = [1.0] + [0.0] * (count - 1)  # whose standard error is 1 / count
    assert mean_and_margin(samples)[1] * count == pytest.approx(t, rel=1e-3)


def test_a_copy_is_no_seed_and_an_unfinished_run_is_named(cli, capsys):
    cli("train CartPole-v1 --num-iterations 2 --eval-episodes 2 --run-dir runs/a")
    shutil.copytree("runs/a", "runs/backup")
    assert " of 1 " in cli("compare runs")
    config = Path("runs/a/config.json")
    config.write_text(
        config.read_text("utf-8").replace('"num_iterations": 2', '"num_iterations": 9'), "utf-8"
    )
    main(["compare", "runs/a"])
    assert "Not finished" in capsys.readouterr().err
