"""Published data through `train`, the command line, `rlmods prepare` and checkpoints."""

import gzip
import json
from pathlib import Path

import pytest
import yaml

import rlmods
from rlmods import InputError, load_rows
from rlmods.cli import main
from rlmods.collectors import Examples
from rlmods.envs import ChatEnv, TRLReward
from rlmods.testing import tiny_policy

ONLINE_OPTIONS = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 2, "progress": False}
ALPACA_ROWS = [{"instruction": "Add 1.", "input": str(value), "output": str(value + 1)} for value in range(2)]


@pytest.fixture
def shards():
    Path("shards").mkdir()
    Path("shards/0.jsonl").write_text(json.dumps(ALPACA_ROWS[0]))
    Path("shards/1.jsonl.gz").write_bytes(gzip.compress(json.dumps(ALPACA_ROWS[1]).encode()))
    return ["shards/0.jsonl", "shards/1.jsonl.gz"]


def score_with_kwargs(completions, **kwargs):
    return [0.0] * len(completions)


def test_train_reads_a_list_of_files(shards):
    seen_prompts = set()

    def record_prompts(prompts):
        seen_prompts.update(prompts)
        return [0.0] * len(prompts)

    trainer = rlmods.train(tiny_policy(), shards, reward_fn=record_prompts, **ONLINE_OPTIONS)
    assert seen_prompts == {"Add 1.\n\n0", "Add 1.\n\n1"} and trainer.config.data == shards


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_the_command_accepts_lists_and_resumes_from_its_config(shards, model_dir, streaming):
    columns = ["columns.prompt=[input,instruction]", "columns.completion=output", "columns.context=null"]
    options = [f"data=[{', '.join(shards)}]", "eval_data=shards/*", f"streaming={streaming}", "output_dir=run"]
    main(["train", "sft", f"model={model_dir}", "steps=1", *options, *columns])
    main(["train", "run/config.yaml", "resume=true", "steps=2"])
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [record["rows"] for record in records if "rows" in record] == [2, 2]


@pytest.mark.parametrize("source", ["shards", "shards/*", "[shards/0.jsonl,shards/1.jsonl.gz]"])
def test_prepare_writes_rows_that_read_back_unchanged(shards, model_dir, source, capsys):
    main(["prepare", source, "rows.parquet", f"model={model_dir}"])
    assert "2 rows of supervised data" in capsys.readouterr().out
    assert list(Examples("rows.parquet")) == load_rows(shards)


@pytest.mark.parametrize("reward", [score_with_kwargs, TRLReward(score_with_kwargs)])
@pytest.mark.parametrize(
    ("columns", "error_pattern"),
    [({"promt": "question"}, "Did you mean 'prompt'"), ({}, "row 1: The column 'question' looks like a part of the")],
)
def test_kwargs_of_a_reward_do_not_suppress_column_errors(reward, columns, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        rlmods.train("./missing_model", [{"prompt": "a", "question": "b"}], reward_fn=reward, columns=columns)


def test_a_reward_may_read_columns_that_are_not_in_the_prompt():
    def score(context, **kwargs):
        return [float(value) + float(label) for value, label in zip(context, kwargs["label"], strict=True)]

    rows = [{"prompt": "a", "context": "1", "gold": "2", "input": "b"}]
    columns = {"label": "gold", "input": None}
    trainer = rlmods.train(tiny_policy(), rows, reward_fn=score, columns=columns, **ONLINE_OPTIONS)
    assert trainer.metrics[-1]["rewards/score"] == 3


@pytest.mark.parametrize(
    ("source", "columns", "released_checksum"),
    [
        (ALPACA_ROWS, {"prompt": "instruction"}, 1580518808),
        ([{"Prompt": "2 + 2?", "reward_model": {"ground_truth": "4"}}], None, 589572388),
        ("tables", None, 3733014134),
    ],
)
def test_checksums_of_version_0_1_0_still_identify_their_data(source, columns, released_checksum):
    Path("tables").mkdir()
    Path("tables/train.csv").write_text("prompt,answer\na,007\n")
    env = ChatEnv(source, columns=columns)
    state = env.state_dict()
    env.load_state_dict(state | {"data": released_checksum})
    with pytest.raises(InputError, match="is not the data that this run was saved with"):
        env.load_state_dict(state | {"data": released_checksum + 1})


def test_a_run_of_version_0_1_0_resumes_with_unchanged_prompts(model_dir):
    rows = [row | {"question": "Not in the prompt"} for row in ALPACA_ROWS]
    columns = {"prompt": "instruction", "completion": "output"}
    options = {"recipe": "sft", "output_dir": "run", "progress": False}
    rlmods.train(model_dir, rows, columns=columns | {"input": None, "question": None}, steps=1, **options)
    config = yaml.safe_load(Path("run/config.yaml").read_text()) | {"columns": columns}
    del config["unknown_tokens"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    for steps in (2, 3):
        trainer = rlmods.train(model_dir, rows, columns=columns, steps=steps, resume=True, **options)
    assert len(trainer.metrics) == 3 and len({record["tokens"] for record in trainer.metrics}) == 1
    assert trainer.config.unknown_tokens == "keep"
