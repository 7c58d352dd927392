import json
from itertools import count
from pathlib import Path

import pandas
import pytest
import torch
from datasets import Dataset

from rlmods import ClassifierWrapper, InputError, TransformersWrapper
from rlmods.collectors import DatasetCollector, Examples
from rlmods.envs import ChatEnv
from rlmods.objectives import SFTLoss
from rlmods.testing import tiny_model, tiny_policy, tiny_tokenizer

TOOLS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
TEXTS = [{"text": f"row {index}"} for index in range(10)]


def build_chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def build_tool_call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def decode_targets(rows, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    (batch,) = DatasetCollector(rows, tokenizer, shuffle=False, **options)
    return [tokenizer.decode(row["tokens"][row["action_mask"]]) for row in batch.unbind(0)]


def collect_prompt_ids(collector):
    return [batch["prompt_id"].tolist() for batch in collector]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "All of it"}, ["All of it</s>"]),
        ("Bare text</s>", ["Bare text</s>"]),
        ({"Prompt": "Q", "Completion": "A"}, ["A</s>"]),
        ({"prompt": build_chat("Q", "A", "R"), "completion": build_chat("", "B")[1:]}, ["B</s>"]),
        ({"messages": build_chat("Q", "A", "R", "B")}, ["A</s>B</s>"]),
        ({"messages": json.dumps(build_chat("Q", "A"))}, ["A</s>"]),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, ["A</s>", "</s>"]),
        (
            {"prompt": "Q", "chosen": build_chat("Q", "A", "R", "B"), "rejected": build_chat("Q", "A", "R", "C")},
            ["B</s>", "C</s>"],
        ),
        (
            {"prompt": build_chat("Q"), "chosen": build_chat("", "A")[1:], "rejected": build_chat("", "B")[1:]},
            ["A</s>", "B</s>"],
        ),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, [" blue</s>", " black</s>"]),
    ],
)
def test_only_completions_are_trained_on(row, expected):
    assert decode_targets([row]) == expected
    if not isinstance(Examples([row]).parse_row(0, Examples([row]).rows[0])[0].content, str):
        assert decode_targets(Examples([row], system_prompt="Be kind.")) == expected


def test_tool_calls_are_trained_on_and_their_results_are_not():
    result = {"role": "tool", "content": "7"}
    rows = [
        {"messages": [*build_chat("Q"), tool_call, result, *build_chat("", "A")[1:]], "tools": [{"name": "f"}]}
        for tool_call in (build_tool_call(x=1), build_tool_call(y=2))
    ]
    expected = [f'{{"name": "f", "arguments": {text}}}</s>A</s>' for text in ('{"x": 1}', '{"y": 2}')]
    assert decode_targets(Dataset.from_list(rows), tiny_tokenizer(TOOLS_TEMPLATE)) == expected
    two_calls = build_tool_call(x=1) | {"tool_calls": build_tool_call(x=1)["tool_calls"] * 2}
    with pytest.raises(InputError, match="row 1: The model's chat template omits tool calls"):
        decode_targets(
            [{"messages": [*build_chat("Q"), two_calls]}],
            tiny_tokenizer(TOOLS_TEMPLATE.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
        )
    assert decode_targets(rows)[0] == '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call></s>A</s>'


@pytest.mark.parametrize(
    ("form", "row", "cause"),
    [
        ("supervised", {"messages": build_chat("Q")}, "no assistant turn"),
        ("supervised", {"messages": [{"from": "human"}]}, "A message must look like"),
        ("supervised", {"prompt": "Q", "completion": " "}, "completion to train on is empty"),
        ("supervised", {"prompt": "Q", "completion": None}, "'completion' is empty"),
        ("supervised", {"prompt": "Q"}, "a 'prompt' but no completion"),
        ("supervised", {"prompt": "Q", "text": "A"}, "a 'prompt' but no completion"),
        ("preference", {"prompt": "Q", "chosen": "", "rejected": "A"}, "'chosen' is empty"),
        ("supervised", {"question": "Q", "answer": "A"}, r"only \['question', 'answer'\]"),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical"),
        ("preference", {"chosen": build_chat("Q", "A"), "rejected": build_chat("Q")}, "no assistant turn"),
        ("preference", {"prompt": "Q", "chosen": "A"}, "no column 'rejected'"),
        *(("rewarded", {"text": "A", "reward": value}, "not a finite number") for value in ("good", None, "nan", [1])),
        ("stepwise", {"prompt": "Q", "completions": ["a", "b"], "labels": [True]}, "2 steps and 1 labels"),
        ("stepwise", {"prompt": "Q", "completions": ["a"], "labels": ["maybe"]}, "true or false"),
    ],
)
def test_an_invalid_row_is_reported_with_the_expected_format(form, row, cause):
    valid_row = {"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B", "reward": "1.5"}
    valid_row |= {"completions": '["a"]', "labels": [1]}
    with pytest.raises(InputError, match=f"row 2: .*{cause}.* Expected: "):
        Examples([valid_row, row], form)


def test_openai_tool_calls_and_weights():
    tool_call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
    }
    row = {
        "messages": [
            *build_chat("Q"),
            {"role": "assistant", "content": "Bad", "weight": 0},
            *build_chat("R"),
            tool_call,
        ]
    }
    assert decode_targets([row], tiny_tokenizer(TOOLS_TEMPLATE)) == ['{"name": "f", "arguments": {"x": 1}}</s>']


def test_reasoning_that_a_template_drops_is_never_lost():
    rows = [{"messages": build_chat("Q", "<think>a</think>A", "R", "<think>b</think>B")}]
    template = TOOLS_TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    assert decode_targets(rows, tiny_tokenizer(template)) == ["<think>a</think>A</s>", "<think>b</think>B</s>"]
    always_stripping_tokenizer = tiny_tokenizer(template.replace("loop.last", "false"))
    assert decode_targets(rows, always_stripping_tokenizer) == [
        "<think>\na\n</think>\n\nA</s>",
        "<think>\nb\n</think>\n\nB</s>",
    ]
    with pytest.raises(InputError, match="omits a part of an assistant message"):
        decode_targets(
            [{"messages": build_chat("Q", "A" * 30)}],
            tiny_tokenizer(TOOLS_TEMPLATE.replace("m.content", "m.content[:20]")),
        )


def test_dataframes_and_csv_files_may_contain_chats():
    rows = [{"prompt": build_chat("It's"), "chosen": build_chat("", "A")[1:], "rejected": build_chat("", "B")[1:]}]
    frame = Dataset.from_list(rows).to_pandas()
    pandas.DataFrame(rows).to_csv("rows.csv", index=False)
    assert decode_targets(frame) == decode_targets("rows.csv") == ["A</s>", "B</s>"]
    assert decode_targets([build_chat("Q", "A"), build_chat("R", "B")]) == ["A</s>", "B</s>"]


def test_a_mapped_column_takes_precedence():
    rows = [{"prompt": "Q", "text": "T", "messages": build_chat("Q", "M")}]
    assert decode_targets(Examples(rows, columns={"completion": "text"})) == ["T</s>"]
    assert decode_targets(Examples(rows, columns={"text": "prompt"})) == ["Q</s>"]


@pytest.mark.filterwarnings("ignore:.*overlong")
def test_truncation_keeps_both_ends_of_the_prompt():
    def decode_truncated(rows, model, **limits):
        (batch,) = DatasetCollector(rows, model, overlong="truncate", **limits)
        return tiny_tokenizer().decode(batch["tokens"][0])

    t5 = TransformersWrapper(tiny_model("t5"), tiny_tokenizer(None))
    pair = {"chosen": "abcdef x", "rejected": "abcdef y"}
    assert decode_truncated([{"prompt": "abcdef.", "completion": "xyz"}], t5, max_tokens=4) == "abc.xyz</s>"
    assert decode_truncated([pair], tiny_tokenizer(), max_prompt_tokens=3) == "aef x</s>"


def test_packed_rows_do_not_attend_to_each_other():
    policy = tiny_policy()
    rows = [{"text": "abc"}, {"text": "zy"}, {"prompt": "Q", "completion": "Yes"}]
    (packed,) = DatasetCollector(rows, policy, shuffle=False)
    unpacked = [policy(batch) for batch in DatasetCollector(rows, policy, shuffle=False, batch_size=1)]
    values = torch.cat([batch["log_probs"][batch["action_mask"]] for batch in unpacked])
    assert policy.path == "tree"
    assert packed["action_mask"].sum(1).tolist() == [4, 3, 4]
    torch.testing.assert_close(SFTLoss()(policy(packed))["loss"], -values.mean())


def test_overlong_rows_are_rejected_or_counted():
    rows = [
        {"prompt": "Q", "completion": "A"},
        {"prompt": "Q", "completion": "Answer"},
        {"prompt": "Q" * 9, "completion": "A"},
    ]
    with pytest.raises(InputError, match="row 2: The sequence has 28 tokens, over the limit of 25"):
        decode_targets(rows, max_tokens=25)
    for overlong, texts, counts in ("drop", ["A</s>"], (0, 2)), ("truncate", ["A</s>", "Answ"], (1, 1)):
        with pytest.warns(
            UserWarning, match="2 of the 3 rows are overlong: {} truncated and {} dropped".format(*counts)
        ):
            assert decode_targets(rows, max_tokens=25, overlong=overlong) == texts
            collector = DatasetCollector(rows, tiny_tokenizer(), max_tokens=25, overlong=overlong)
        assert len(list(collector)) == 1
        assert (collector.metrics["rows/truncated"], collector.metrics["rows/dropped"]) == counts
    with pytest.warns(UserWarning, match="1 truncated and 0 dropped"):
        assert decode_targets(rows, max_prompt_tokens=22, overlong="truncate") == ["A</s>", "Answer</s>", "A</s>"]


def test_a_pair_that_truncation_makes_identical_is_dropped():
    rows = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": "Well, A", "rejected": "Well, B"},
    ]
    with pytest.warns(UserWarning, match="0 truncated and 1 dropped"):
        assert decode_targets(rows, max_tokens=25, overlong="truncate") == ["A</s>", "B</s>"]


def test_rewards_are_standardised_over_the_data():
    (batch,) = DatasetCollector([("a", ("Q", "b"), "c"), (1, 2.0, "6")], tiny_tokenizer(), shuffle=False)
    torch.testing.assert_close(batch["reward"], torch.tensor([-2, -1, 3]) / 7**0.5)
    with pytest.raises(InputError, match="same reward"):
        DatasetCollector([("a", "b"), (1, 1)], tiny_tokenizer())


def test_steps_are_labelled_at_their_last_token(model_dir):
    wrapper = ClassifierWrapper.from_pretrained(model_dir, per_step=True)
    (batch,) = DatasetCollector([{"prompt": "Q", "completions": ["ab", "c\nd"], "labels": [True, False]}], wrapper)
    assert wrapper.tokenizer.decode(batch["tokens"][0]) == "Q\n\nab\nc\nd\n"
    assert batch["action_mask"][0].nonzero().tolist() == [[5], [9]]
    assert batch["step_labels"][0].nonzero().tolist() == [[5]]


@pytest.mark.parametrize("source", ["list", "iterable", "file"])
@pytest.mark.parametrize("saved_at", [2, 3])
def test_each_row_occurs_once_per_epoch_across_a_resume(source, saved_at):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in TEXTS))

    def build_collector():
        data = {"list": TEXTS, "iterable": Dataset.from_list(TEXTS).to_iterable_dataset(), "file": "rows.jsonl"}[source]
        return DatasetCollector(Examples(data, streaming=source == "file"), tiny_tokenizer(), batch_size=4, epochs=2)

    expected = collect_prompt_ids(build_collector())
    first = build_collector()
    resumed = build_collector()
    assert [len(rows) for rows in expected] == [4, 4, 2] * 2
    assert expected[:3] != expected[3:]
    assert all(
        sorted(row for rows in epoch for row in rows) == list(range(10)) for epoch in (expected[:3], expected[3:])
    )
    list(zip(range(saved_at), first, strict=False))
    resumed.load_state_dict(first.state_dict())
    assert collect_prompt_ids(resumed) == expected[saved_at:]
    assert first.total_steps == (6 if source == "list" else None)


def test_an_endless_stream_is_read_only_as_needed():
    numbers = count()
    batches = collect_prompt_ids(
        DatasetCollector(({"text": str(number)} for number in numbers), tiny_tokenizer(), steps=3)
    )
    assert len({row for rows in batches for row in rows}) == 48
    assert next(numbers) == 10_000


def test_an_invalid_row_late_in_a_stream_is_reported():
    rows = iter([*TEXTS * 101, {"text": ""}])
    with pytest.raises(InputError, match="row 1011: There is no text"):
        list(DatasetCollector(rows, tiny_tokenizer(), batch_size=500))


@pytest.mark.parametrize("missing_prompt", [{}, {"prompt": None}])
def test_a_pair_with_a_missing_prompt_is_rejected(missing_prompt):
    pair = {"chosen": "Blue.", "rejected": "Seven."}
    with pytest.raises(InputError, match="row 1: The column 'prompt' is empty"):
        Examples([pair | missing_prompt, pair | {"prompt": "Name a colour."}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Is it blue?", "chosen": "Yes", "rejected": "No"}, "columns.prompt=question"),
        ({"chosen": build_chat("a", "b"), "rejected": build_chat("c", "d")}, "differ in message 1"),
        ({"messages": [{"role": "assistant", "content": "b", "weight": 0.5}]}, "weight must be 0 or 1"),
        ({"text": "Plain."}, "system_prompt would have no effect"),
    ],
)
def test_nothing_in_a_row_is_silently_ignored(row, cause):
    with pytest.raises(InputError, match=cause):
        Examples([row], system_prompt="Be brief.")


def test_the_system_and_prompt_columns_are_prepended_to_a_chat():
    row = {"system": "S", "prompt": "a", "messages": build_chat("a", "b")[1:]}
    (sample,) = Examples([row], system_prompt="Other").parse_row(0, row)
    assert (sample.content.transcript, sample.target_start) == ("S\n\na\n\nb", 2)
    assert ChatEnv([row]).get_history(0).transcript == "S\n\na"


def test_a_large_dataset_validates_only_the_rows_that_the_run_reaches():
    rows = [{"text": "x" * (50 if index % 2 else 5)} for index in range(10_001)]
    with pytest.raises(InputError, match="over the limit"):
        DatasetCollector(rows, tiny_tokenizer(), steps=2, max_tokens=20)
    with pytest.warns(UserWarning, match="rows that this run reaches"):
        collector = DatasetCollector(rows, tiny_tokenizer(), steps=2, max_tokens=20, overlong="drop")
    assert collector.total_steps == 2
    assert [len(batch) for batch in collector] == [16, 16]
