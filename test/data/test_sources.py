"""Files, lists, globs and directories give the same rows, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from compression import zstd
from itertools import batched
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from rlmods import InputError, load_rows
from rlmods.collectors import Examples
from rlmods.data.loading import stream_rows

ROWS = [{"prompt": f"Question {index}", "answer": answer} for index, answer in enumerate(["007", "1.10", "NA", "4"])]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}


def write_rows(name, rows, compression="", line_end="\n", encoding="utf-8"):
    path = Path(f"{name}{compression}")
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = Path(name).suffix
    text = io.StringIO()
    if suffix == ".parquet":
        Dataset.from_list(list(rows)).to_parquet(path)
        return str(path)
    if suffix == ".json":
        json.dump(rows, text, indent=1)
    elif suffix == ".jsonl":
        text.writelines(json.dumps(row, ensure_ascii=False) + line_end for row in rows)
    else:
        delimiter = "," if suffix == ".csv" else "\t"
        writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator=line_end)
        writer.writeheader()
        writer.writerows(rows)
    path.write_bytes(COMPRESSORS[compression](text.getvalue().encode(encoding)))
    return str(path)


CELLS = st.sampled_from(["007", "1.10", "NA", "null", "1e5", "2024-01-02"]) | st.text("ab é,;\"'\\\n\u2028[{😀")
FILE_LAYOUTS = st.tuples(
    st.sampled_from([".jsonl", ".json", ".csv", ".tsv", ".parquet"]),
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([str.lower, str.title]),
)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12), st.integers(1, 6), st.data())
def test_the_layout_of_files_does_not_change_their_rows(cells, shard_size, data):
    expected = [{"prompt": f"{prompt}?", "answer": answer} for prompt, answer in cells]
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        for index, shard in enumerate(batched(expected, shard_size, strict=False), 8):
            suffix, compression, line_end, encoding, change_case = data.draw(FILE_LAYOUTS)
            rows = [{change_case(name): value for name, value in row.items()} for row in shard]
            compression = "" if suffix == ".parquet" else compression
            paths.append(write_rows(f"{directory}/part-{index}{suffix}", rows, compression, line_end, encoding))
        for source in (paths, directory, f"{directory}/part-*"):
            for rows in (load_rows(source), stream_rows(source)):
                assert [{name: row[name] for name in ("prompt", "answer")} for row in rows] == expected


@pytest.mark.parametrize(
    "names",
    [
        ["a.csv", "b.csv"],
        ["0000.parquet", "0001.parquet"],
        ["data/train-00000-of-00002-0123456789abcdef.parquet", "data/train-00001-of-00002-fedcba9876543210.parquet"],
        ["train/0.jsonl", "train/1.jsonl"],
        ["train1.jsonl", "train2.jsonl"],
        ["problems_0.jsonl", "problems_1.jsonl"],
        ["problems-01.jsonl", "problems-02.jsonl"],
        ["part_a.jsonl", "part_b.jsonl"],
        ["shard_7/rows.jsonl", "shard_12/rows.jsonl"],
        ["aime2024-1-of-2.jsonl", "aime2024-2-of-2.jsonl"],
    ],
)
@pytest.mark.parametrize("directory", ["shards", "my data [1].parquet"])
def test_a_directory_of_shards_loads_without_type_inference(directory, names):
    write_rows(f"{directory}/{names[0]}", ROWS[:3])
    write_rows(f"{directory}/{names[1]}", ROWS[3:])
    write_rows(f"{directory}/.cache/other.jsonl", ROWS)
    Path(directory, "README.md").write_text("Notes")
    assert load_rows(directory) == load_rows([directory]) == ROWS


@pytest.mark.parametrize(
    "names",
    [
        ("heldout.jsonl", "problems.jsonl"),
        ("heldout/0.csv", "problems/0.csv"),
        ("problems.jsonl", "test.jsonl"),
        ("train.jsonl", "train.parquet"),
        ("train.jsonl", "train_heldout.jsonl"),
        ("train/easy.jsonl", "train/heldout.jsonl"),
        ("train_prefs-00000-of-00001.jsonl", "train_sft-00000-of-00001.jsonl"),
        ("main/train-00000-of-00001.jsonl", "socratic/train-00000-of-00001.jsonl"),
        ("train-00000-of-00001.jsonl", "train-00000-of-00002.jsonl"),
        ("aime2024.jsonl", "aime2025.jsonl"),
        ("aime_24.jsonl", "aime_25.jsonl"),
        ("aime2024-0000.jsonl", "aime2025-0000.jsonl"),
        ("2024/train.jsonl", "2025/train.jsonl"),
        ("train_2024.jsonl", "train_2025.jsonl"),
        ("data_v1.jsonl", "data_v2.jsonl"),
        ("level_1.jsonl", "level_2.jsonl"),
        ("model_a.jsonl", "model_b.jsonl"),
    ],
)
def test_unrelated_files_in_a_directory_are_named_and_not_merged(names):
    for name in names:
        write_rows(f"data/{name}", ROWS)
    with pytest.raises(InputError, match=", ".join(names)):
        load_rows("data")
    assert load_rows("data/**/*") == ROWS * 2


@pytest.mark.parametrize(("source", "suffix"), [("data@train[:2]", "jsonl"), ("data", "txt")])
def test_unrelated_files_are_not_merged_by_datasets_either(source, suffix):
    Path("data").mkdir()
    for name in ("train", "train_heldout"):
        Path(f"data/{name}.{suffix}").write_text('{"text": "a"}')
    with pytest.raises(InputError, match="not named as shards"):
        load_rows(source)


def test_a_missing_shard_is_an_error():
    for index in (0, 2):
        write_rows(f"data/train-0000{index}-of-00003.jsonl", ROWS)
    with pytest.raises(InputError, match="declare 3 shards, but there are 2"):
        load_rows("data")


def test_splits_and_subsets_of_a_directory():
    write_rows("data/train.csv", ROWS[:3])
    write_rows("data/test.csv", ROWS[3:])
    assert (load_rows("data"), load_rows("data@test")) == (ROWS[:3], ROWS[3:])
    with pytest.raises(InputError, match=r"no split 'dev', only \['train', 'test'\]"):
        load_rows("data@dev")
    Path("data/README.md").write_text("---\nconfigs:\n- config_name: small\n  data_files: test.csv\n---\n")
    assert load_rows("data:small") == load_rows("data") == ROWS[3:]


def test_a_directory_may_contain_symbolic_links_like_the_hub_cache():
    Path(write_rows("blob.jsonl", ROWS)).rename("blob")
    Path("snapshot").mkdir()
    Path("snapshot/train.jsonl").symlink_to("../blob")
    assert load_rows("snapshot") == ROWS


def test_directories_from_save_to_disk():
    dataset = Dataset.from_list(ROWS)
    dataset.save_to_disk("single")
    DatasetDict({"test": dataset}).save_to_disk("one_split")
    DatasetDict({"train": dataset, "test": dataset.select([0])}).save_to_disk("two_splits")
    assert load_rows("single") == load_rows("one_split") == load_rows("two_splits") == ROWS
    assert load_rows("two_splits@test") == ROWS[:1]


def test_a_list_of_strings_is_loaded_as_paths_or_as_prompts():
    paths = [write_rows("my b.jsonl", ROWS[:1]), write_rows("a.csv", ROWS[1:])]
    assert load_rows(paths) == load_rows(tuple(map(Path, paths))) == ROWS
    prompts = ["Describe a.csv", "/* A comment */", "~5 apples", ""]
    assert load_rows(prompts) == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize(
    ("source", "error_pattern"),
    [
        (["a.jsonl", "missing.jsonl"], "missing.jsonl: There is no such file"),
        (["missing.jsonl", "absent.jsonl"], "missing.jsonl: There is no such file"),
        (["a.jsonl", "*.jsonl"], "a.jsonl twice"),
        ("*.csv", "No data file matches"),
        ("*.jsonl", "invalid.jsonl: Line 1"),
        ("plain.jsonl.gz", "cannot be read: Not a gzipped file"),
        ("truncated.jsonl.gz", "cannot be read: Compressed file ended"),
    ],
)
def test_an_invalid_source_raises_a_specific_error(source, error_pattern):
    write_rows("a.jsonl", ROWS)
    Path("invalid.jsonl").write_text("{")
    Path("plain.jsonl.gz").write_text("{}")
    Path("truncated.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes())[:-12])
    with pytest.raises(InputError, match=error_pattern):
        load_rows(source)


@pytest.mark.parametrize(
    "text",
    ['prompt\tanswer\n"a\t1\nb\t2\nc"\t3\nd\t4\n', 'prompt\tanswer\r\na\t"1\r\n\r\nb\t2"\r\n', 'prompt\n"a\nb\nc"'],
)
def test_quotes_in_a_tsv_file_never_merge_rows(text):
    Path("rows.tsv").write_text(text, newline="")
    with pytest.raises(InputError, match="Lines 2 to 4 are ambiguous"):
        load_rows("rows.tsv")


def test_a_stream_of_several_files_is_read_again_each_epoch():
    rows = [{"text": str(index)} for index in range(4)]
    paths = [write_rows("a.jsonl", rows[:1], ".gz"), write_rows("b.parquet", rows[1:])]
    examples = Examples(paths, streaming=True)
    assert list(examples) == list(examples) == rows


def test_a_quoted_tsv_cell_may_start_or_end_with_a_line_break():
    rows = [{"prompt": "a", "answer": "1\n"}, {"prompt": "\nb", "answer": "2"}]
    assert load_rows(write_rows("rows.tsv", rows)) == rows
