"""The data of KTO: completions with a binary label, or pairs."""

from pathlib import Path

import numpy as np
import pytest

import rlmods
from rlmods import InputError
from rlmods.collectors import DatasetCollector, Examples
from rlmods.testing import tiny_tokenizer

CHAT = [
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "content": "A2"},
]
BAD_ROW = {"prompt": "Q", "completion": "B", "label": False}


def collect_targets(data, **options):
    """Return the text that each row is trained on, and whether it is desirable."""
    tokenizer = tiny_tokenizer()
    (batch,) = DatasetCollector(Examples(data, "unpaired", **options), tokenizer, shuffle=False)
    assert len(batch["episode_id"].unique()) == len(batch)
    texts = [tokenizer.decode(row["tokens"][row["action_mask"]], skip_special_tokens=True) for row in batch.unbind(0)]
    return list(zip(texts, (batch["reward"] > 0).tolist(), strict=True))


@pytest.mark.parametrize(
    "labels",
    [
        (True, False),
        (1, 0),
        (1.0, -1.0),
        (np.True_, np.False_),
        ("TRUE", " False"),
        ("Thumbs up", "👎"),
        ("yes", "no"),
        ("1.00", "0E+00"),
    ],
    ids=str,
)
def test_each_spelling_of_a_label_is_read(labels):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in zip("AB", labels, strict=True)]
    assert collect_targets(rows) == [("A", True), ("B", False)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:3], "completion": CHAT[3:], "label": True},
        {"messages": CHAT, "label": True},
        {"instruction": "Q", "input": "", "output": "A2", "kto_tag": True},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A2"}], "kto_tag": True},
        {"prompt": "Q", "completion": "A2", "chosen": None, "rejected": None, "Label": 1},
    ],
)
def test_the_label_rates_the_last_response(row):
    with pytest.warns(UserWarning, match="are labeled desirable"):
        assert collect_targets([row]) == [("A2", True)]


def test_pairs_and_labeled_rows_can_be_mixed():
    rows = [{"prompt": "Q", "chosen": "C", "rejected": "R"}, BAD_ROW, BAD_ROW | {"completion": ""}]
    assert collect_targets(rows) == [("C", True), ("R", False), ("B", False), ("", False)]


def test_supervised_training_warns_about_undesirable_rows():
    rows = [BAD_ROW | {"label": label} for label in (False, "False", True, 0)]
    with pytest.warns(UserWarning, match="false in 2 of the 4 rows.*recipe kto"):
        Examples(rows, "supervised")


def test_the_format_is_inferred_only_from_boolean_labels():
    assert Examples([BAD_ROW, BAD_ROW | {"label": True}]).form == "unpaired"
    assert Examples([BAD_ROW | {"label": "True"}, BAD_ROW]).form == "unpaired"
    assert Examples([BAD_ROW | {"label": "geography"}]).form == "supervised"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"label": 4}, "row 2: .*must be true or false.*not 4"),
        ({"label": None}, "row 2: The column 'label' is empty"),
        ({"label": " "}, "row 2: The column 'label' is empty"),
        ({"label": -1}, "both -1 and 0"),
        ({"label": True, "completion": ""}, "row 2: The completion to train on is empty"),
    ],
)
def test_an_invalid_row_names_its_cause(values, cause):
    with pytest.raises(InputError, match=cause):
        Examples([BAD_ROW, BAD_ROW | values], "unpaired")


def test_a_csv_file_trains_with_a_mapped_label(model_dir):
    Path("feedback.csv").write_text("question,response,thumbs\nQ1,A,up\nQ2,B,down\n")
    columns = {"prompt": "question", "completion": "response", "label": "thumbs"}
    trainer = rlmods.train(model_dir, "feedback.csv", recipe="kto", columns=columns, progress=False)
    assert trainer.batch["reward"][trainer.batch["prompt_id"].argsort()].tolist() == [1, 0]
