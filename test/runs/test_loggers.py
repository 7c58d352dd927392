import csv
import json
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import rlmods
from rlmods import InputError, Logger, Run
from rlmods.cli import main
from rlmods.core.batch import stack_objects
from rlmods.runs.mlflow_client import to_mlflow_name
from rlmods.runs.samples import MAX_TEXT_LENGTH
from rlmods.testing import tiny_policy


@pytest.fixture(autouse=True)
def _use_offline_wandb(monkeypatch, tmp_path):
    directories = dict.fromkeys(("CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in ({"MODE": "offline", "ERROR_REPORTING": "false"} | directories).items():
        monkeypatch.setenv(f"WANDB_{name}", value)


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    """One SQLite store for all tests, since creating its tables is slow."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/store.db"


@pytest.fixture(autouse=True)
def _use_local_mlflow(monkeypatch, mlflow_uri):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)


def create_mlflow_client():
    from mlflow import MlflowClient  # It reads the telemetry setting on import.

    return MlflowClient()


def read_mlflow_run():
    return create_mlflow_client().get_run(json.loads(Path("run/mlflow.json").read_text())["id"])


def read_mlflow_metric(name):
    """Return the latest value of each step."""
    history = create_mlflow_client().get_metric_history(read_mlflow_run().info.run_id, name)
    return sorted(
        {metric.step: metric.value for metric in sorted(history, key=lambda metric: metric.timestamp)}.items()
    )


def read_csv_metric(name):
    with Path("run/metrics.csv").open(newline="") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def read_tensorboard_metric(name):
    return [(event.step, event.value) for event in EventAccumulator("run/tensorboard").Reload().Scalars(name)]


def parse_wandb_records(path):
    """Yield the records of a W&B transaction log.

    After a 7-byte file header, it has blocks of 32 KiB with fragments of records. A fragment has a 7-byte header: a
    checksum, a length and a type. Type 1 is a complete record, and type 4 is the last fragment of one.
    """
    content = path.read_bytes()
    offset = 7
    payload = b""
    while True:
        bytes_left_in_block = -offset % 2**15
        if bytes_left_in_block < 7:
            offset += bytes_left_in_block
        if offset >= len(content):
            return
        end = offset + 7 + int.from_bytes(content[offset + 4 : offset + 6], "little")
        payload += content[offset + 7 : end]
        if content[offset + 6] in (1, 4):
            yield Record.FromString(payload)
            payload = b""
        offset = end


def read_wandb_id():
    return json.loads(Path("run/wandb.json").read_text())["id"]


def read_wandb_metric(name):
    paths = sorted(Path("run/wandb").glob(f"offline-*/run-{read_wandb_id()}.wandb"))
    histories = (record.history.item for path in paths for record in parse_wandb_records(path))
    records = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    return [(record["step"], record[name]) for record in records if name in record]


@pytest.mark.parametrize("lost_steps", [0, 2])
def test_loggers_continue_after_a_resume(lost_steps):
    model = torch.nn.Linear(1, 1)
    loggers = ["csv", "tensorboard", "wandb", "mlflow"]
    with Run("run", logger=loggers) as run:
        run.log({"loss": 1, "note": "text"})
        run.log({"loss": 2})
        run.update_last_record({"eval/x": 7})
        run.save(model=model)
        for _ in range(lost_steps):
            run.log({"loss": -1})
    first_id = read_wandb_id()
    mlflow_id = read_mlflow_run().info.run_id
    with Run("run", logger=loggers) as run:
        run.resume(model=model)
        run.log({"loss": 3, "=new()": 5})
    for read_metric in read_csv_metric, read_tensorboard_metric, read_wandb_metric:
        assert (read_metric("loss"), read_metric("eval/x")) == ([(1, 1), (2, 2), (3, 3)], [(2, 7)])
    assert read_csv_metric("'=new()") == [(3, 5)]
    assert (read_wandb_id() == first_id) == (not lost_steps)
    assert read_mlflow_run().info.run_id == mlflow_id
    assert (read_mlflow_metric("loss")[:3], read_mlflow_metric("eval/x")) == ([(1, 1), (2, 2), (3, 3)], [(2, 7)])


def test_a_logger_added_on_resume_receives_the_earlier_steps(model_dir):
    Path("data.csv").write_text("text\nOne.\nTwo.\n")
    main(["train", "sft", f"model={model_dir}", "data=data.csv", "steps=2", "output_dir=run"])
    main(["train", "run/config.yaml", "resume=true", "steps=3", "logger=[csv,tensorboard,wandb,mlflow]"])
    losses = [json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    for read_metric in read_csv_metric, read_tensorboard_metric, read_wandb_metric, read_mlflow_metric:
        assert dict(read_metric("loss")) == pytest.approx(dict(enumerate(losses, 1))) and len(losses) == 3


def score_length(completions):
    return [len(text) for text in completions]


def test_wandb_receives_bounded_tables_of_samples_and_mlflow_the_metrics():
    prompts = [f"Prompt {index}." for index in range(10)]
    options = {"prompts_per_step": 10, "group_size": 3, "max_new_tokens": 2, "save_every": 0, "progress": False}
    trainer = rlmods.train(
        tiny_policy(),
        prompts,
        reward_fn=score_length,
        eval_dataset=["Held out."],
        steps=3,
        log_samples_every=3,
        save_rollouts=False,
        logger=["wandb", "mlflow"],
        output_dir="run",
        **options,
    )
    files_dir = next(Path("run/wandb").glob("offline-*/files"))
    tables = {
        split: [json.loads(path.read_text()) for path in sorted(files_dir.glob(f"media/table/samples/{split}_*"))]
        for split in ("train", "eval")
    }
    assert sorted(table["data"][0][0] for table in tables["train"]) == [1, 3]
    assert sorted(table["data"][0][:2] for table in tables["eval"]) == [[0, "Held out."], [3, "Held out."]]
    table = max(tables["train"], key=lambda table: table["data"][0][0])
    assert table["columns"] == ["step", "prompt", "completion", "reward", "length", "truncated", "rewards/score_length"]
    episodes = {(history.prompt, history.completion) for history in trainer.batch["history"]}
    assert len(table["data"]) == 16 and all((row[1], row[2]) in episodes for row in table["data"])
    assert all(row[3] == row[6] == len(row[2]) for row in table["data"])
    assert read_mlflow_metric("eval/pass_at_1") == [(step, trainer.metrics[step]["eval/pass@1"]) for step in (0, 3)]
    assert (read_mlflow_run().info.status, read_mlflow_run().data.params["optimizer.lr"]) == ("FINISHED", "1e-06")


def test_samples_are_shortened_and_redacted_and_can_be_disabled():
    class SampleLogger(Logger):
        def log_samples(self, samples, step, split):
            received.extend(samples)

    received = []
    history = rlmods.History("Use postgresql://me:madeup@host/db")
    history.append("assistant", "x" * 10**5 + " end", tool_calls=[{"function": {"name": "search", "arguments": {}}}])
    history.append("tool", "No results.")
    history.append("assistant", "Done.")
    batch = rlmods.make_batch(prompts=[[5]], replies=[[7]], reward=[float("nan")])
    batch.update({"history": stack_objects([history]), "turns": torch.tensor([2])})
    for interval in (0, 1):
        with Run(f"run-{interval}", logger=SampleLogger(), log_samples_every=interval) as run:
            run.log({}, batch)
    (sample,) = received
    assert (sample.prompt, sample.reward) == ("Use postgresql://<hidden>@host/db", None)
    assert len(sample.completion) <= MAX_TEXT_LENGTH and "search" in sample.completion
    assert sample.completion.endswith("\n[tool] No results.\n[assistant] Done.")


def test_mlflow_has_no_secret_and_records_changed_options_and_failures(mlflow_uri):
    model = torch.nn.Linear(1, 1)
    config = {"steps": 1, "own": {"openai_key": "madeup-key"}, "system_prompt": "x" * 10_000}
    with pytest.raises(ZeroDivisionError), Run("run", config=config, logger="mlflow") as run:
        run.log({"loss": 1, "flag": True, "missing": float("nan")})
        run.save(model=model)
        raise ZeroDivisionError
    assert read_mlflow_run().info.status == "FAILED"
    with Run("run", config=config | {"steps": 2}, logger="mlflow") as run:
        run.resume(model=model)
        run.log({"loss": 2})
    data = read_mlflow_run().data
    assert (data.params["steps"], data.params["own.openai_key"], data.tags["resumed.steps"]) == ("1", "<hidden>", "2")
    assert data.metrics == {"loss": 2, "flag": 1, "step": 2} and read_mlflow_run().info.status == "FINISHED"
    assert b"madeup-key" not in Path(mlflow_uri.removeprefix("sqlite:///")).read_bytes()

    create_mlflow_client().delete_run(read_mlflow_run().info.run_id)
    with Run("run", logger="mlflow") as run:
        run.resume(model=model)
        run.log({"loss": 3})
    assert read_mlflow_metric("loss") == [(1, 1), (2, 3)]


def test_an_mlflow_outage_loses_no_metric_and_does_not_stop_the_run():
    with pytest.warns(UserWarning, match="MLflow has not received"), Run("run", logger="mlflow") as run:
        run.save_kernels({})  # It starts the logger.
        run_id = read_mlflow_run().info.run_id
        create_mlflow_client().delete_run(run_id)  # The store rejects the metrics of a deleted run.
        run.log({"loss": 1})
        run._sample_loggers[0]._client._request.result()
        create_mlflow_client().restore_run(run_id)
        run.log({"loss": 2})
    assert read_mlflow_metric("loss") == [(1, 1), (2, 2)]


def test_an_unreachable_mlflow_server_is_an_early_error_and_telemetry_is_off_by_default(monkeypatch):
    create_mlflow_client()
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed_server:
        closed_server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:madeup@127.0.0.1:{closed_server.getsockname()[1]}")
        with pytest.raises(InputError, match="Cannot use the MLflow store") as error:
            Run("run", logger="mlflow")
    assert "madeup" not in str(error.value) and os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


@pytest.mark.parametrize("name", ["", "/", "..", "a/../b", "/a//./b/", "rewards/<lambda>", "é\n", "a/" * 200])
def test_mlflow_accepts_every_converted_name(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(to_mlflow_name(name), 1.0, 0, 0)


@pytest.mark.parametrize(
    ("module", "argv", "extra"),
    [
        ("wandb", ["train", "gym_ppo", "logger=wandb"], "wandb"),
        ("mlflow", ["train", "gym_ppo", "logger=mlflow"], "mlflow"),
        ("tensorboard", ["train", "gym_ppo", "logger=tensorboard"], "tensorboard"),
        ("gymnasium", ["train", "gym_ppo"], "gym"),
        ("plotly.offline", ["report", "."], "report"),
        ("ray", ["sweep", "sweep.yaml"], "sweep"),
    ],
)
def test_the_error_names_a_missing_extra(module, argv, extra, monkeypatch):
    Path("sweep.yaml").write_text("space: {seed: [1, 2]}")
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "rlmods.sweeps.tuning", raising=False)
    with pytest.raises(SystemExit, match=rf'pip install "\.\[{extra}\]"'):
        main(argv)
    assert not Path("runs").exists()
