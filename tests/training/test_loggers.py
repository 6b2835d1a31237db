"""Against the real clients: W&B in its offline mode, and MLflow on a local store."""

import json
import shutil
import sys
import threading
from pathlib import Path

import pandas
import pytest

import ppo_gym
from ppo_gym import InputWarning
from ppo_gym.training import trackers

RETURN = "charts/episodic_return"
pytestmark = pytest.mark.filterwarnings("error:Logging to")


@pytest.fixture(autouse=True)
def _nothing_leaves_this_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")


def train(log_to, callbacks=(), **settings):
    usual = {"num_envs": 4, "num_iterations": 3, "eval_episodes": 2, "run_dir": "run"}
    return ppo_gym.make("CartPole-v1", log_to=log_to, **usual | settings).train(callbacks=callbacks)


def points(tag=RETURN):
    """As TensorBoard has them."""
    curve = ppo_gym.compare("run").runs[0].curves[tag]
    return pytest.approx(dict(zip(curve.steps, curve.values, strict=True)))


def test_the_csv_has_tensorboard_s_curves_once_after_a_resume():
    def late_column(report):
        if report.iteration == 2:
            report.metrics["=a,b"] = 5

    train("csv", [late_column], eval_every=9, checkpoint_every=1)
    shutil.rmtree("run/checkpoints/00000003")
    with Path("run/ppo-gym-curves.csv").open("a", encoding="utf-8") as file:
        file.write("99")  # as a kill may leave it
    ppo_gym.resume("run", num_iterations=4)
    table = pandas.read_csv("run/ppo-gym-curves.csv", index_col="step")
    assert len(table) == 5
    for tag in (RETURN, "eval/episodic_return"):
        assert table[tag].dropna().to_dict() == points(tag)
    assert table["'=a,b"].dropna().tolist() == [5]


def test_mlflow_gets_settings_and_curves_and_a_resume_goes_on_with_its_run():
    import mlflow

    train("mlflow", [lambda report: report.metrics.update({"odd (name)": 1})])
    ppo_gym.resume("run", num_iterations=5)
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("ppo-gym").experiment_id])
    assert (run.info.status, run.data.params["gamma"]) == ("FINISHED", "0.99")
    assert {x.step: x.value for x in client.get_metric_history(run.info.run_id, RETURN)} == points()
    assert run.data.metrics["odd _name_"] == 1


def test_wandb_gets_settings_and_curves():
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    train("wandb")
    wandb.teardown()
    [file] = Path("run").glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in leveldb_records(file.read_bytes())]
    [run] = [x.run for x in records if x.HasField("run")][:1]
    assert (run.project, {x.key: x.value_json for x in run.config.update}["gamma"]) == (
        "ppo-gym",
        "0.99",
    )
    rows = [
        {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
        for record in records
    ]
    assert {row["_step"]: row[RETURN] for row in rows if RETURN in row} == points()


def leveldb_records(data):
    """W&B's offline file is a header and then LevelDB's log. A short run fits in one block."""
    assert len(data) < 32768
    start = 7
    while start < len(data):
        length = int.from_bytes(data[start + 4 : start + 6], "little")
        yield data[start + 7 : start + 7 + length]
        start += 7 + length


def test_a_store_that_fails_warns_once_and_the_other_loggers_go_on(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    with pytest.warns(InputWarning, match="Logging to mlflow has stopped") as caught:
        assert train(["mlflow", "csv"]).iterations == 3
    assert sum("Logging to" in str(x.message) for x in caught) == 1
    assert len(pandas.read_csv("run/ppo-gym-curves.csv")) == 4


def test_a_missing_client_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.warns(InputWarning, match="pip install wandb"):
        assert train("wandb").iterations == 3


def test_a_server_that_never_answers_holds_nothing_up(monkeypatch):
    import mlflow

    answer = threading.Event()
    monkeypatch.setattr(mlflow, "MlflowClient", answer.wait)
    monkeypatch.setattr(trackers, "_LONGEST_WAIT", 0.1)
    with pytest.warns(InputWarning, match="no answer"):
        assert train("mlflow").iterations == 3
    answer.set()
