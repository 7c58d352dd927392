"""Published dataset formats and column mapping."""

import json
import pickle
import re

import pandas
import pytest
from datasets import Dataset

from rlmods import InputError, load_rows
from rlmods.collectors import Examples
from rlmods.envs import ChatEnv

ALPACA_ROW = {"instruction": "Translate.", "input": "Bonjour", "output": "Hello"}
VERL_ROW = {"prompt": [{"role": "user", "content": "2 + 2?"}], "reward_model": {"style": "rule", "ground_truth": "4"}}
QUESTION = {"from": "human", "value": "Q"}
CHOSEN = {"from": "gpt", "value": "Good"}
REJECTED = {"from": "gpt", "value": "Bad"}
CALL = {"name": "add", "arguments": {"a": 1}}


def get_chats(data, columns=None):
    """Return the message texts of each sample in the first row."""
    examples = Examples(data, columns=columns)
    return [[message["content"] for message in sample.content] for sample in examples.parse_row(0, examples.rows[0])]


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        (ALPACA_ROW, None, ["Translate.\n\nBonjour", "Hello"]),
        (ALPACA_ROW, {"prompt": "instruction", "completion": "output"}, ["Translate.\n\nBonjour", "Hello"]),
        (ALPACA_ROW | {"text": "All"}, {"completion": "output"}, ["Translate.\n\nBonjour", "Hello"]),
        ({name.title(): text for name, text in ALPACA_ROW.items()}, None, ["Translate.\n\nBonjour", "Hello"]),
        (ALPACA_ROW | {"input": ""}, None, ["Translate.", "Hello"]),
        (ALPACA_ROW | {"input": None, "output": 4}, None, ["Translate.", "4"]),
        (ALPACA_ROW, {"input": None}, ["Translate.", "Hello"]),
        (ALPACA_ROW, {"system": "instruction", "prompt": "input", "completion": "output"}, list(ALPACA_ROW.values())),
        (
            ALPACA_ROW | {"system": "S", "history": [["a", "b"]]},
            None,
            ["S", "a", "b", "Translate.\n\nBonjour", "Hello"],
        ),
        ({"instruction": "Who?", "context": "Ann sang.", "response": "Ann"}, None, ["Who?\n\nAnn sang.", "Ann"]),
        (
            {"question": "Who?", "choices": ["A", "B"], "completion": "A"},
            {"prompt": ["question", "choices"]},
            ["Who?\n\nA\nB", "A"],
        ),
        ({"conversations": [QUESTION], "completion": CHOSEN}, None, ["Q", "Good"]),
    ],
)
def test_the_prompt_includes_every_instruction_column(row, columns, expected):
    assert get_chats([row], columns) == get_chats(load_rows([row], columns), columns) == [expected]
    assert [message["content"] for message in ChatEnv([row], columns=columns).get_history(0)] == expected[:-1]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [QUESTION], "chosen": "Good", "rejected": "Bad"},
        {"conversations": [QUESTION], "chosen": CHOSEN, "rejected": REJECTED},
        {"conversations": [QUESTION], "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"conversations": [QUESTION], "chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]},
        {"conversations": [QUESTION, CHOSEN], "chosen": "Good", "rejected": "Bad"},
        {"instruction": "Q", "input": "", "chosen": "Good", "rejected": "Bad"},
    ],
)
def test_preference_pairs_keep_their_prompt(row):
    pandas.DataFrame([row]).to_csv("pairs.csv", index=False)
    assert get_chats([row]) == get_chats("pairs.csv") == [["Q", "Good"], ["Q", "Bad"]]


def test_an_alpaca_output_of_two_texts_is_a_pair():
    assert get_chats([{"instruction": "Q", "output": ["Good", "Bad"]}]) == [["Q", "Good"], ["Q", "Bad"]]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                QUESTION,
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "1"},
                CHOSEN,
            ],
            "tools": json.dumps([{"type": "function", "function": {"name": "add"}}]),
        },
        {
            "messages": [
                {"role": "user", "content": "Q"},
                {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"a": 1}'}},
                {"role": "function", "content": "1"},
                {"role": "assistant", "content": "Good"},
            ],
            "functions": [{"name": "add"}],
        },
    ],
)
def test_function_calls_become_tool_calls(row):
    examples = Examples([row])
    (sample,) = examples.parse_row(0, examples.rows[0])
    assert sample.content.tools == [{"type": "function", "function": {"name": "add"}}]
    assert sample.content.messages == [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "Good"},
    ]


def test_an_online_row_may_have_tools_as_json_text_and_a_list_as_its_answer():
    env = ChatEnv([{"prompt": "Q", "tools": '[{"name": "add"}]', "answer": ["4"]}, {"prompt": "Q", "tools": ""}])
    assert (env.get_history(0).tools, env.get_history(1).tools, env.rows[0]["answer"]) == (
        [{"name": "add"}],
        None,
        ["4"],
    )


def test_the_ground_truth_of_verl_is_the_answer():
    Dataset.from_list([VERL_ROW]).to_parquet("verl.parquet")
    pandas.json_normalize([VERL_ROW]).to_csv("verl.csv", index=False)
    for source in ("verl.parquet", "verl.csv"):
        assert load_rows(source)[0]["answer"] == "4"
        assert load_rows(source, {"target": "reward_model.ground_truth"})[0]["target"] == "4"
    assert pickle.loads(pickle.dumps(load_rows("verl.parquet"))) == [VERL_ROW | {"answer": "4"}]
    assert load_rows([VERL_ROW | {"answer": "5"}])[0]["answer"] == "5"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dotted_path_follows_keys_indices_and_json_text(streaming):
    rows = [{"text": "x", **row} for row in ({}, {"a": {"b": ["1", "2"]}}, {"a": '{"b": ["3"]}'}, {"a.b.-1": "4"})]
    examples = Examples(rows, columns={"answer": "a.b.-1"}, streaming=streaming)
    assert [row["answer"] for row in examples] == [None, "2", "3", "4"]


@pytest.mark.parametrize(
    ("row", "columns", "error_pattern"),
    [
        (VERL_ROW, {"answer": "reward_model.ground_truht"}, "Did you mean 'reward_model.ground_truth'"),
        (VERL_ROW, {"system": ["prompt", "reward_model"]}, "Only text and numbers can be joined"),
        (VERL_ROW, {"answer": None}, "columns.answer=null would have no effect"),
        (ALPACA_ROW | {"history": "Long ago"}, None, "'history' must be a list of"),
        ({"conversations": [QUESTION, REJECTED], "chosen": "a", "rejected": "b"}, None, "cannot be the prompt"),
        ({"conversations": [{"value": "Q"}], "chosen": "a", "rejected": "b"}, None, "A message must look like"),
        ({"conversations": [QUESTION, {"from": "function_call", "value": "f(1)"}]}, None, "Row 1: A function call"),
        ({"prompt": "Q", "completion": "A", "tools": "add"}, None, "'tools' is not valid JSON"),
        ({"prompt": "Q", "completion": "A", "Context": "C"}, None, r"'Context' .* columns.prompt=\[prompt,Context\]"),
        (ALPACA_ROW, {"prompt": "input", "completion": "output"}, "'instruction' looks like a part of the prompt"),
        ({"prompt": "Q", "completion": "A", "system_prompt": "S"}, None, "columns.system=system_prompt"),
    ],
)
def test_an_invalid_or_ambiguous_row_raises_a_specific_error(row, columns, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        Examples([row], columns=columns)


def test_a_prompt_like_column_that_the_prompt_contains_is_used():
    row = {"prompt": "Which one?\nA. red\nB. blue", "question": "which  one?", "choices": ["red", "blue"], "input": ""}
    assert get_chats([row | {"completion": "A"}]) == [[row["prompt"], "A"]]


def parse_suggested_columns(error):
    mappings = re.findall(r"columns\.(\w+)=(\S+)", str(error).partition(" to include it")[0])
    return {target: sources.strip("[]").split(",") for target, sources in mappings}


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("options", {"A": "aspirin", "B": "heparin"}, "A. aspirin\nB. heparin"),
        ("options", [{"key": "A", "value": "aspirin"}], "A. aspirin"),
        ("choices", {"text": ["sun", "moon"], "label": ["A", "B"]}, "A. sun\nB. moon"),
        ("choices", [4, 7], "4\n7"),
        ("choices", ["4", "7"], "4\n7"),
        ("input", 4, "4"),
        ("context", {"title": ["T", "U"], "sentences": [["Bob did."], ["Ann."]]}, "T\nBob did.\nU\nAnn."),
        ("context", [["T", ["Bob did."]]], "T\nBob did."),
        ("context", {"contexts": ["Bob did."], "reasoning_required_pred": ["y", "e", "s"]}, "Bob did."),
        ("Body", "Tom has 3.", "Tom has 3."),
    ],
)
def test_a_structured_column_is_reported_and_the_suggested_mapping_includes_it(name, value, expected_text):
    rows = [{"question": "Is 47 prime?", name: value}]
    with pytest.raises(InputError, match=f"'{name}' looks like a part of the prompt") as raised:
        ChatEnv(rows, columns={"prompt": "question"}).check_unused_columns()
    env = ChatEnv(rows, columns=parse_suggested_columns(raised.value))
    env.check_unused_columns()
    assert env.rows[0]["prompt"] == f"Is 47 prime?\n\n{expected_text}"


@pytest.mark.parametrize(
    ("row", "expected_chat"),
    [
        (ALPACA_ROW, ["Translate.\n\nBonjour\n\nText", "Hello"]),
        ({"prompt": [QUESTION], "completion": "Good"}, ["Q\n\nText", "Good"]),
        ({"messages": [QUESTION, CHOSEN]}, ["Text\n\nQ", "Good"]),
        ({"conversations": [QUESTION, CHOSEN]}, ["Text\n\nQ", "Good"]),
        ({"conversation": [QUESTION], "chosen": "Good", "rejected": "Bad"}, ["Text\n\nQ", "Good"]),
        ({"chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]}, ["Text\n\nQ", "Good"]),
        ({"chosen": "Good", "rejected": "Bad"}, ["Text", "Good"]),
    ],
)
def test_the_suggested_mapping_works_in_each_format(row, expected_chat):
    rows = [row | {"passage": "Text"}]
    with pytest.raises(InputError, match="'passage' looks like a part of the prompt") as raised:
        Examples(rows)
    assert get_chats(rows, parse_suggested_columns(raised.value))[0] == expected_chat


def test_a_chat_column_of_a_pair_is_its_prompt_or_an_error():
    pair = {"chosen": "Good", "rejected": "Bad"}
    assert get_chats([pair | {"conversation": [QUESTION]}]) == [["Q", "Good"], ["Q", "Bad"]]
    with pytest.raises(InputError, match=r"columns\.prompt=dialogue"):
        Examples([pair | {"dialogue": [QUESTION]}])
