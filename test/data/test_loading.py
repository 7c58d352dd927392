"""`load_rows` and `materialize_rows` on single files, datasets and frames."""

import json
import pickle
import tracemalloc
from pathlib import Path

import pytest
from datasets import Dataset

from rlmods import History, InputError, load_rows
from rlmods.data import readers
from rlmods.data.loading import materialize_rows
from rlmods.testing import tiny_tokenizer

ROWS = [{"prompt": "Café, 1;2\nor?", "answer": "007"}, {"prompt": "b\u2028c", "answer": "NA"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Café, 1;2\nor?",007\nb\u2028c,NA\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", JSONL),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", "\ufeff\n" + CSV.replace("prompt,answer", " Prompt ,ANSWER") + ",\n"),
        ("a.csv", 'prompt;answer\r\n"Café, 1;2\nor?";007\r\nb\u2028c;NA\r\n'),
        ("a.tsv", 'prompt\tanswer\n"Café, 1;2\nor?"\t007\nb\u2028c\tNA'),
    ],
)
def test_text_file_variants_load_the_same_rows(name, text):
    Path(name).write_bytes(text.encode())
    assert [{key: row[key] for key in ("prompt", "answer")} for row in load_rows(name)] == ROWS


def test_parquet_datasets_frames_and_repositories_load_the_same_rows():
    Path("repo").mkdir()
    dataset = Dataset.from_list(ROWS)
    dataset.to_parquet("repo/train.parquet")
    dataset.select([1]).to_parquet("repo/test.parquet")
    for source in Path("repo/train.parquet"), dataset, dataset.to_pandas(), "repo":
        assert load_rows(source) == ROWS
    assert load_rows("repo:default@test") == ROWS[1:]


def test_columns_are_renamed_and_can_swap():
    assert load_rows([{"q": "x"}], {"prompt": "q"})[0]["prompt"] == "x"
    swapped = load_rows([{"prompt": "a", "answer": "b"}], {"prompt": "answer", "answer": "prompt"})
    assert swapped == [{"prompt": "b", "answer": "a"}]


def test_arrow_adds_no_keys_to_tool_data():
    def build_row(name):
        call = {"role": "assistant", "content": "", "tool_calls": [{"arguments": {name: 1}}]}
        return {"prompt": [call], "tools": [{"name": name, "parameters": {name: "int"}}]}

    Dataset.from_list([build_row("x"), build_row("y")]).to_parquet("tools.parquet")
    tokenizer = tiny_tokenizer(
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.get('tool_calls') | tojson }}{% endfor %}"
    )
    first, second = (History(row["prompt"], row["tools"]).render(tokenizer) for row in load_rows("tools.parquet"))
    assert (first.count('"x"'), first.count('"y"'), second.count('"x"'), second.count('"y"')) == (3, 0, 0, 3)


@pytest.mark.parametrize(
    ("name", "content", "error_pattern"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": }\n', r"a\.jsonl: Line 3, column 12"),
        ("a.jsonl", b'{"prompt": "a"}\n5\n', "Row 2 must be an object"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.jsonl", b' {"prompt": "a"}{"prompt": "b"}', "Line 1, column 17 is not valid JSON: Extra data"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b"prompt,answer\na,1\nb,c,2\n", "Line 3 has 3 cells"),
        ("a.csv", b'prompt\n"open\n', "not valid CSV"),
        ("a.csv", b"Export,\n,\nprompt,answer\na,1\n", "Line 3 .* the header names only 'Export'"),
        ("a.csv", b"prompt,prompt\na,b\n", "twice"),
        ("a.csv", "prompt\nCafé".encode("cp1252"), "not UTF-8"),
        ("a.parquet", b"text", "not valid Parquet"),
        ("a.xlsx", b"", r"must end in one of \.jsonl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_file_raises_a_specific_error(name, content, error_pattern):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=error_pattern):
        load_rows(name)


def test_a_missing_file_or_column_raises_input_error():
    with pytest.raises(InputError, match="no such file"):
        load_rows("missing.jsonl")
    with pytest.raises(InputError, match="Did you mean 'question'"):
        load_rows([{"question": "x"}], {"prompt": "questoin"})


def test_a_line_over_the_length_limit_is_rejected():
    Path("a.jsonl").write_text(json.dumps({"prompt": "x" * readers.MAX_ROW_CHARACTERS}))
    with pytest.raises(InputError, match="Line 1 is longer than the limit"):
        load_rows("a.jsonl")


@pytest.mark.parametrize(("header", "completion"), [("prompt, completion", "A"), ("prompt,completion", " A")])
def test_spaces_after_commas_are_skipped_only_if_the_header_has_them(header, completion):
    Path("rows.csv").write_text(f"{header}\nQ, A\n")
    assert load_rows("rows.csv") == [{"prompt": "Q", "completion": completion}]


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.csv"])
def test_sharegpt_chats_are_converted_to_standard_messages(name):
    turns = [
        {"from": role, "value": text} for role, text in [("system", "Be brief."), (" Human ", "Café?"), ("gpt", "007")]
    ]
    quoted = json.dumps(turns).replace('"', '""')
    Path(name).write_text(
        f'Conversations\n"{quoted}"\n' if name.endswith("csv") else json.dumps({"conversations": turns})
    )
    expected = zip(["system", "user", "assistant"], ["Be brief.", "Café?", "007"], strict=True)
    assert load_rows(name)[0]["messages"] == [{"role": role, "content": text} for role, text in expected]


def test_rows_of_a_large_file_are_stored_on_disk_and_read_back_unchanged():
    rows = [{"Prompt": f"{index:0100}", "n": [index]} for index in range(50_001)]
    Path("large.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = [row | {"prompt": row["Prompt"]} for row in rows]
    tracemalloc.start()
    loaded_rows = materialize_rows("large.jsonl")
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 9e6
    assert list(loaded_rows) == expected == list(pickle.loads(pickle.dumps(loaded_rows)))
    indices = (9_999, 10_000, 10_064, -1)
    assert [loaded_rows[index] for index in indices] == [expected[index] for index in indices]
