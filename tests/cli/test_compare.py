import csv
import re
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

import ppo_gym
from ppo_gym.analysis import grouping
from ppo_gym.analysis.statistics import mean_and_margin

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


def counts(folder="runs"):
    return [row["runs"] for row in ppo_gym.compare(folder).rows]


def train(run_dir, env_id="CartPole-v1", callbacks=(), **settings):
    usual = {"num_envs": 4, "num_steps": 32, "num_iterations": 2, "eval_episodes": 0}
    ppo = ppo_gym.make(env_id, run_dir=run_dir, update_epochs=1, **usual | settings)
    return ppo.train(callbacks=callbacks)


def test_a_copy_or_a_seed_that_was_trained_twice_counts_once_and_is_named(cli):
    for name, seed in [("a", 1), ("again", 1), ("b", 2)]:
        train(f"runs/{name}", seed=seed)
    shutil.copytree("runs/b", "runs/backup")
    assert counts() == [2]
    shown = cli("compare runs")
    assert "again has the curves of" in shown
    assert "backup has the curves of" in shown


def test_one_seed_with_two_results_is_not_pooled():
    for seed, final in [(1, 5), (2, 6), (1, 50), (2, 60)]:
        cleanrl_run(seed, [0, final])
    assert sorted(row["final_return"] for row in ppo_gym.compare("cleanrl").rows) == [5, 6, 50, 60]


def test_an_unfinished_run_has_its_own_row_and_one_that_a_callback_ended_is_finished():
    def stop_or_fail(report):
        if Path("fail").exists():
            raise KeyboardInterrupt
        return report.iteration == 2 + Path("late").exists()

    train("runs/1", seed=1, num_iterations=9, callbacks=[stop_or_fail])
    Path("late").touch()
    train("runs/2", seed=2, num_iterations=9, callbacks=[stop_or_fail])
    Path("fail").touch()
    with pytest.raises(KeyboardInterrupt):
        train("runs/3", seed=3, num_iterations=9, callbacks=[stop_or_fail])
    finished, unfinished = ppo_gym.compare("runs").rows
    assert (finished["runs"], finished["unfinished"], unfinished["runs"]) == (2, "-", 1)
    assert re.fullmatch(r"at \d+ steps", unfinished["unfinished"])


def test_a_run_whose_annealed_rate_followed_another_budget_is_no_repeat():
    train("runs/a", seed=1, num_iterations=1, lr_schedule="linear")
    ppo_gym.resume("runs/a", num_iterations=2)
    train("runs/b", seed=2, lr_schedule="linear")
    budgets = [row["budget"] for row in ppo_gym.compare("runs").rows]
    assert budgets == ["num_iterations was 1 until iteration 1", "-"]


def test_runs_that_ended_no_episode_are_shown(cli):
    evaluated = train("runs/a", "MountainCar-v0", eval_episodes=1)
    train("runs/b", "MountainCar-v0", gamma=0.5)
    train("runs/c")
    shown = cli("compare runs --plot t.png --csv t.csv")
    assert [row["final_return"] for row in table()][:2] == [str(evaluated.after.mean_return), ""]
    assert len(table()) == 3
    assert "b ended no episode" in shown
    assert counts("runs/b") == [1]


def test_a_linked_run_is_shown_and_curves_of_another_kind_are_named(cli):
    train("runs/a", seed=1)
    train("elsewhere", seed=2)
    Path("runs/b").symlink_to(Path("elsewhere").absolute())
    Path("runs/loop").symlink_to(Path("runs").absolute())
    with SummaryWriter("runs/sft") as writer:
        writer.add_scalar("train/loss", 1, 1)
    assert counts() == [2]
    assert "sft is no PPO run" in cli("compare runs")


def test_each_env_has_its_own_threshold(cli):
    cleanrl_run(1, [0, 480, 500])
    cleanrl_run(1, [-500, -200, -90], env_id="Acrobot-v1")
    cleanrl_run(1, [0, 0.95, 1], env_id="Small-v0")
    cleanrl_run(1, [0, 100, 1000], env_id="Large-v0")
    rows = ppo_gym.compare("cleanrl", plot="t.png").rows
    assert {row["env_id"]: (row["threshold"], row["steps_to_threshold"]) for row in rows} == {
        "CartPole-v1": (475, 200),
        "Acrobot-v1": (-100, 300),
        "Small-v0": (0.9, 200),
        "Large-v0": (900, 300),
    }


def test_a_secret_in_cleanrl_s_settings_is_not_shown(cli):
    cleanrl_run(1, [1, 2], api_key="sk-first-key", server="http://me:hunter22@one")
    cleanrl_run(2, [1, 3], api_key="sk-other-key", server="http://me:hunter22@two")
    shown = cli("compare cleanrl --csv t.csv") + Path("t.csv").read_text("utf-8")
    assert "@two" in shown
    assert not re.search("sk-|hunter22", shown)


def test_a_file_is_shown_from_the_working_folder(cli):
    Path("mine.py").write_text(
        "def loss(batch):\n    return -batch.log_prob * batch.advantage\n", "utf-8"
    )
    cli(f"train {QUICK}")
    cli(f"train {QUICK} --policy-loss mine.py:loss")
    assert "mine.py:loss" in cli("compare runs").split()


def test_every_path_in_a_setting_is_shown_from_the_working_folder():
    files = [f"{Path.cwd() / name}:f" for name in ("a.py", "b.py")]
    assert grouping.shown(files) == "['a.py:f', 'b.py:f']"
    assert grouping.shown(elsewhere := f"/other{files[0]}") == elsewhere
