"""Against the real clients: W&B in its offline mode, and MLflow on a local store."""

import json
import shutil
import sys
import threading
from pathlib import Path

import pandas
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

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


def mlflow_runs():
    import mlflow

    client = mlflow.MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name("ppo-gym").experiment_id])


def mlflow_run():
    """The only one, which must have each of TensorBoard's points once."""
    client, [run] = mlflow_runs()
    history = client.get_metric_history(run.info.run_id, RETURN)
    assert {x.step: x.value for x in history} == points()
    assert len(history) == len(points().expected)
    return run


def interrupt(report):
    if report.iteration == 2:
        raise KeyboardInterrupt


def go_back_and_change_the_rate():
    shutil.rmtree("run/checkpoints/00000003")
    shutil.rmtree("run/checkpoints/00000002")
    ppo_gym.resume("run", learning_rate=0.5, num_iterations=2)


@pytest.mark.slow
def test_mlflow_agrees_with_the_run_after_each_kind_of_resume():
    with pytest.raises(KeyboardInterrupt):
        train("mlflow", [lambda report: report.metrics.update({"odd (name)": 1}), interrupt])
    first = mlflow_run()
    assert (first.info.status, first.data.metrics["odd _name_"]) == ("FAILED", 1)
    mlflow_runs()[0].set_tag(first.info.run_id, "note", "mine")

    ppo_gym.resume("run")
    assert (mlflow_run().info.run_id, mlflow_run().info.status) == (first.info.run_id, "FINISHED")
    ppo_gym.resume("run", learning_rate=0.25)  # which trains nothing, and so changes nothing
    assert mlflow_run().data.params == first.data.params

    go_back_and_change_the_rate()
    data = mlflow_run().data
    assert (data.params["learning_rate"], data.params["num_iterations"]) == ("0.5", "2")
    assert data.tags["note"] == "mine"

    shutil.copytree("run", "copy")
    ppo_gym.resume("copy", num_iterations=3)
    assert sorted(run.data.params["num_iterations"] for run in mlflow_runs()[1]) == ["2", "3"]


def test_wandb_agrees_with_a_run_that_went_back_and_changed():
    train("wandb")
    go_back_and_change_the_rate()
    records = wandb_records()
    [run] = [x.run for x in records if x.HasField("run")][:1]
    config = {x.key: x.value_json for x in run.config.update}
    assert (run.project, config["learning_rate"], config["num_iterations"]) == (
        "ppo-gym",
        "0.5",
        "2",
    )
    rows = [
        {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
        for record in records
    ]
    assert {row["_step"]: row[RETURN] for row in rows if RETURN in row} == points()


def test_the_hparams_tab_has_the_settings_of_the_last_resume():
    train(())
    go_back_and_change_the_rate()
    events = EventAccumulator("run").Reload()
    [content] = events.PluginTagToContent("hparams").values()
    assert (
        parse_session_start_info_plugin_data(content).hparams["learning_rate"].number_value == 0.5
    )
    assert {x.step: x.value for x in events.Scalars(RETURN)} == points()


def test_the_trackers_do_not_record_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo-gym", "--env-kwargs", "api_key=sk-on-the-command-line"])
    train(["wandb", "mlflow"])
    assert wandb_records()
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if b"sk-on-the" in path.read_bytes()] == []


def wandb_records():
    """Its offline file is a header and then LevelDB's log. A short run fits in one block."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    [file] = Path("run").glob("wandb/offline-run-*/*.wandb")
    data, start, records = file.read_bytes(), 7, []
    assert len(data) < 32768
    while start < len(data):
        length = int.from_bytes(data[start + 4 : start + 6], "little")
        records.append(Record.FromString(data[start + 7 : start + 7 + length]))
        start += 7 + length
    return records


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
