"""What `train` writes to its output directory: timed checkpoints, and metrics from callbacks and for loggers."""

import csv
import shutil
from pathlib import Path

import pytest
import torch

import rlmods
from rlmods import InputError, Run
from rlmods.cli import main
from rlmods.runs.run_directory import read_config, read_metrics


def score_by_index(completions):
    return list(range(len(completions)))


@pytest.fixture
def train(model_dir):
    def run_training(**options):
        defaults = {"reward_fn": score_by_index, "output_dir": "run", "optimizer": {"lr": 1e-2}, "progress": False}
        sizes = {"steps": 4, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 3}
        return rlmods.train(model_dir, ["a", "b", "c"], **defaults | sizes | options)

    return run_training


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [({"save_minutes": 1e-6}, [1, 2, 3, 4]), ({}, [4]), ({"save_minutes": None, "save_every": 3}, [3, 4])],
)
def test_checkpoints_by_elapsed_time(train, options, expected_steps):
    train(keep_checkpoints=9, **options)
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == expected_steps


def test_save_every_0_saves_no_checkpoint(train):
    def make_save_due(trainer, metrics):
        trainer.config.save_minutes = 1e-6

    train(save_every=0, callbacks=[make_save_due])
    assert not Path("run/checkpoints").exists()
    with pytest.raises(InputError, match="save_minutes would have no effect"):
        train(save_every=0, save_minutes=5)


@pytest.mark.parametrize(("schedule", "name"), [("cosine", "adamw"), ("linear", "muon")])
def test_a_schedule_follows_the_new_step_count(train, schedule, name):
    optimizer = {"lr": 1e-3, "schedule": schedule, "name": name}
    train(optimizer=optimizer)
    rates = [record["lr"] for record in train(optimizer=optimizer, steps=8, resume=True).metrics]
    expected = [record["lr"] for record in train(optimizer=optimizer, steps=8, output_dir="expected").metrics]
    assert rates[4] == pytest.approx(5e-4) and rates[4:] == expected[4:]


class RecordingLogger(rlmods.Logger):
    def __init__(self):
        self.records = {}

    def log(self, line):
        self.records.setdefault(line["step"], {}).update(line)


def test_metrics_from_callbacks_are_logged_in_their_step(train):
    def add_key(trainer, metrics):
        metrics["added"] = torch.tensor(10 * metrics["step"])

    def call_log(trainer, metrics):
        trainer.run.log({"logged": -metrics["step"]})

    logger = RecordingLogger()
    trainer = train(callbacks=[add_key, call_log], logger=["csv", logger], save_every=1)
    assert read_metrics(Path("run")) == trainer.metrics == list(logger.records.values())
    with Path("run/metrics.csv").open() as file:
        rows = [[int(row[name]) for name in ("step", "added", "logged")] for row in csv.DictReader(file)]
    assert rows == [[step, 10 * step, -step] for step in (1, 2, 3, 4)]
    assert read_config(Path("run"))["logger"] == ["csv"]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda trainer, metrics: metrics.update(value=object()), "cannot be written as JSON"),
        (lambda trainer, metrics: trainer.run.log({}, step=7), "adds metrics to step 1"),
    ],
)
def test_a_callback_that_logs_invalid_metrics_loses_no_step(train, callback, message):
    with pytest.raises(InputError, match=message):
        train(callbacks=[callback])
    assert Run("run").get_checkpoint_step() == len(read_metrics(Path("run"))) == 1


def test_the_logger_option(train, model_dir):
    logger = RecordingLogger()
    assert train(logger=logger, steps=1).metrics == list(logger.records.values())
    Path("data.csv").write_text("text\nOne.\n")
    main(["train", "sft", f"model={model_dir}", "data=data.csv", "logger=null", "output_dir=no-logger"])
    assert read_config(Path("no-logger"))["logger"] == []
    with pytest.raises(InputError, match=r"rlmods\.Logger instance"):
        train(logger=RecordingLogger)


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize("save_every", [0, 50])
def test_a_removed_output_directory_is_an_error(train, step, save_every):
    def remove_directory(trainer, metrics):
        if metrics["step"] == step:
            shutil.rmtree("run")

    with pytest.raises(InputError, match="output_dir run was removed"):
        train(callbacks=[remove_directory], save_every=save_every, logger="csv")
    assert not Path("run").exists()
