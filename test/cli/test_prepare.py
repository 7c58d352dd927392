"""The `prepare` command."""

import json
from pathlib import Path

import pytest
from datasets import Dataset

from rlmods import load_rows
from rlmods.cli import main


def write_rows(rows):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_report_and_the_parquet_file(model_dir, capsys):
    write_rows([{"q": "Q", "completion": "A" * length} for length in (1, 3, 8)])
    main(["prepare", "data.jsonl", f"model={model_dir}", "columns.prompt=q", "max_tokens=24"])
    report = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert report[0] == "data.jsonl: 3 rows of supervised data, all valid."
    assert report[2:4] == ["tokens 23 25 30 30 78", "tokens trained on 2 4 8 9 15"]
    assert report[4].startswith("2 rows are overlong") and "Row 2: The sequence has 25 tokens" in report[4]
    assert Dataset.from_parquet("data.parquet", cache_dir="cache")[2] == {
        "q": "Q",
        "prompt": "Q",
        "completion": "A" * 8,
    }
    with pytest.raises(SystemExit, match="must be a new file"):
        main(["prepare", "data.jsonl", f"model={model_dir}", "columns.prompt=q"])


def test_values_that_arrow_would_coerce_are_preserved(model_dir):
    extras = [{"x": 1, "y": None}, {"y": "two", "x": 1.5}, {}]
    answers = [1, "two", 2**70]
    rows = [{"prompt": "Q", "answer": answer, "extra": extra} for answer, extra in zip(answers, extras, strict=True)]
    write_rows(rows)
    main(["prepare", "data.jsonl", "out/rows.parquet", f"model={model_dir}"])
    assert json.dumps(load_rows("out/rows.parquet")) == json.dumps(rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "row 2: 'chosen' and 'rejected' are identical"),
        (["recipe=sft"], "row 1: The row has a 'prompt' but no completion"),
        (["steps=1"], "An option must be"),
    ],
)
def test_bad_data_writes_nothing(model_dir, arguments, cause):
    write_rows([{"prompt": "Q", "chosen": "A", "rejected": rejected} for rejected in "BA"])
    with pytest.raises(SystemExit, match=cause):
        main(["prepare", "data.jsonl", f"model={model_dir}", *arguments])
    assert [path.name for path in Path().iterdir()] == ["data.jsonl"]
