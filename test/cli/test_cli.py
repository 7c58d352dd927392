"""The `train` command: argument parsing, config files, help and error messages."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from rlmods import Run, load_batch
from rlmods.cli import main
from rlmods.config.options import serialize_options
from rlmods.recipes.options import LANGUAGE_OPTIONS, build_config, parse_override
from rlmods.testing import tiny_tokenizer

PLUGINS = """
from rlmods import Recipe
from rlmods.objectives import GroupAdvantage, GRPOLoss

def measure_length(completions):
    return [len(text) for text in completions]

def print_step(trainer, metrics):
    print("step callback", metrics["step"])

def build_recipe(config):
    return Recipe(GroupAdvantage(scale=False), 2 * GRPOLoss())
"""


@pytest.fixture
def train_arguments(model_dir):
    Path("my data (1).csv").write_text("Question;Solution\nWhat is 1 + 1?;2\nAnd 2 + 2?;#### 4.\n")
    Path("plugins.py").write_text(PLUGINS)
    data = ["data=my data (1).csv", "columns.prompt=question", "columns.answer=solution"]
    return [
        f"model={model_dir}",
        *data,
        "steps=1",
        "prompts_per_step=2",
        "group_size=2",
        "max_new_tokens=4",
        "output_dir=run",
    ]


def read_last_metrics():
    return json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])


def test_train_then_resume_a_copy_from_the_saved_config(train_arguments, capsys):
    Path("base.yaml").write_bytes("\ufeffoptimizer:\r\n  lr: 1e-3\r\nsteps: 9\r\nsystem_prompt: Café ${x}\r\n".encode())
    main(
        [
            "train",
            "rloo",
            "base.yaml",
            *train_arguments,
            "reward=[math,plugins.py:measure_length]",
            "reward_weights=[1,0.5]",
        ]
    )
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["optimizer"]["lr"], config["steps"], config["system_prompt"]) == (1e-3, 1, "Café ${x}")
    assert {
        "rewards/math",
        "rewards/measure_length",
    } <= read_last_metrics().keys() and "step 1/1" in capsys.readouterr().err
    shutil.copytree("run", "copy")
    main(["train", "copy/config.yaml", "resume=true", "steps=2"])
    assert [Run(name).get_checkpoint_step() for name in ("run", "copy")] == [1, 2]
    assert "copy resumes from step 1" in capsys.readouterr().err


def test_custom_components_load_from_a_file_and_prompts_can_be_unformatted(train_arguments, capsys):
    main(
        [
            "train",
            "plugins.py:build_recipe",
            *train_arguments,
            "reward=plugins.py:measure_length",
            "callbacks=plugins.py:print_step",
            "chat_template=none",
        ]
    )
    assert "loss/policy" in read_last_metrics() and "step callback 1" in capsys.readouterr().out
    assert tiny_tokenizer().decode(load_batch("run/rollouts/step-000001.jsonl")["tokens"][0, :3]) in ("Wha", "And")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("optimzer.lr=1", r"Did you mean 'optimizer\.lr'"),
        ("steps=ten", "steps cannot be 'ten'"),
        ("steps=1,2", "takes one value"),
        ("--steps", "no dashes"),
        ("precision=fp64", "fp32, bf16"),
        ("reward=plugins.py:measure_lenth", "Did you mean 'measure_length'"),
        ("reward=missing.py:measure_length", "no file"),
        ("missing.yaml", "Cannot read the config"),
        ("columns.prompt=query", "no column 'query'"),
        ("max_prompt_tokens=9", "row 1: The prompt has 34 tokens"),
        ("model=./no-such-model", "Cannot load"),
    ],
)
def test_errors_are_one_message(train_arguments, argument, cause):
    with pytest.raises(SystemExit, match=f"^rlmods: .*{cause}"):
        main(["train", "grpo", *train_arguments, "reward=math", argument])
    assert not Path("run").exists()


@pytest.mark.parametrize("text", ["Think, then answer: {x} = [y]", r"\${a} ${b}", "007", "???"])
def test_string_options_are_taken_verbatim(text):
    assert build_config(dict([parse_override(f"system_prompt={text}")])).system_prompt == text


def test_stop_strings_can_contain_line_breaks():
    assert build_config(dict([parse_override(r'stop=["\n\nQ:","END"]')])).stop == ["\n\nQ:", "END"]


@pytest.mark.parametrize("argument", ["--help", "stpes=1"])
def test_help_and_misspelled_options_do_not_import_torch(argument):
    command = [sys.executable, "-X", "importtime", "-m", "rlmods", "train", argument]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "rlmods.config" in result.stderr
    assert not any(module in result.stderr for module in ("torch", "pydantic", "hydra"))
    assert (
        all(name in result.stdout for name in LANGUAGE_OPTIONS) if argument == "--help" else "'steps'" in result.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["columns.sytem=question"], "Did you mean 'system'"),
        (["max_turns=2"], "an episode has a single turn"),
        (["save_every=0", "keep_checkpoints=3"], "save_every is 0"),
        (["workers=2", "parallel.tensor=2", "lora.rank=2"], "LoRA works with"),
    ],
)
def test_unused_options_are_rejected_before_the_model_loads(train_arguments, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["train", "grpo", *train_arguments, "reward=math", "model=./no-such-model", *arguments])


def test_serialized_options_are_builtin_values_without_credentials():
    options = {
        "vllm": {"hf_token": "hunter2", "range": (1, np.float32(2))},
        "reward": ["https://me:hunter2@localhost/a"],
    }
    saved = yaml.safe_dump(serialize_options(options | {"reward_options.headers.X": "hunter2"}))
    assert "hunter2" not in saved and yaml.safe_load(saved)["vllm"]["range"] == [1, 2]
