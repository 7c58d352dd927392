"""Supervised targets under templates that rewrite turns."""

import pytest
from chat_templates import load_template_tokenizer

from rlmods import History, InputError
from rlmods.collectors import DatasetCollector

QUESTION = {"role": "user", "content": "Q"}


def encode_rows(template_name, row, **options):
    """Return the text before the first target, and the targets, of each row."""
    tokenizer = load_template_tokenizer(template_name)
    (batch,) = DatasetCollector([row], tokenizer, **options)
    starts = batch["action_mask"].int().argmax(1)
    return [
        (tokenizer.decode(row["tokens"][:start]), tokenizer.decode(row["tokens"][row["action_mask"]]))
        for row, start in zip(batch, starts, strict=True)
    ]


@pytest.mark.parametrize(
    ("template_name", "completion", "expected"),
    [
        ("qwen3_5_think", "<reasoning>R</reasoning>A", "\n</think>\n\n<reasoning>R</reasoning>A<|im_end|>"),
        ("gptoss", "<think>\n\n</think>\n\nA", "<|channel|>final<|message|>A<|return|>"),
        ("smollm2", "<think>R</think>A", "<think>R</think>A<|im_end|>"),
        ("qwen3_5_nothink", "<think>R</think>A", "R\n</think>\n\nA<|im_end|>"),
    ],
)
def test_inline_think_tags_are_converted_to_the_templates_delimiters(template_name, completion, expected):
    assert encode_rows(template_name, {"prompt": "Q", "completion": completion})[0][1] == expected


def test_reasoning_enables_thinking_unless_it_is_disabled():
    row = {"prompt": "Q", "completion": "<think>R</think>A"}
    expected = History("Q", None, {"enable_thinking": True}).render(load_template_tokenizer("gemma4_v10"), True)
    assert encode_rows("gemma4_v10", row)[0][0] == expected
    with pytest.raises(InputError, match=r"row 1: An assistant message has reasoning, but .* enable_thinking=False"):
        encode_rows("qwen3", row | {"chat_template_kwargs": {"enable_thinking": False}})


def test_content_with_a_call_follows_a_prompt_that_disables_thinking():
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    row = {"prompt": "Q", "completion": [{"role": "assistant", "content": "Wait.", "tool_calls": [call]}]}
    ((prompt, target),) = encode_rows("gemma4_v10", row)
    assert prompt == History("Q").render(load_template_tokenizer("gemma4_v10"), True)
    assert target == "Wait.<|tool_call>call:f{}<tool_call|><|tool_response>"


@pytest.mark.parametrize(
    ("prefill", "completion", "expected"),
    [("It is", " 4", " 4<|im_end|>"), ("<think>\nSo", " 4</think>A", " 4\n</think>\n\nA<|im_end|>")],
)
def test_a_completion_continues_a_prefill(prefill, completion, expected):
    prompt = [QUESTION, {"role": "assistant", "content": prefill}]
    expected_prompt = History(prompt).render(load_template_tokenizer("qwen3"), True)
    assert encode_rows("qwen3", {"prompt": prompt, "completion": completion}) == [(expected_prompt, expected)]


@pytest.mark.parametrize("template_name", ["qwen3", "olmo3_instruct", "glm4moe", "smollm2"])
def test_a_long_chat_without_reasoning_is_one_row(template_name):
    ((_, targets),) = encode_rows(template_name, {"messages": [QUESTION, {"role": "assistant", "content": "A"}] * 30})
    assert targets.count("A") == 30 and "Q" not in targets


def test_truncation_keeps_the_turns_that_fit():
    answer = {"role": "assistant", "content": "<think>R</think>A"}
    row = {"messages": [QUESTION, answer, {"role": "user", "content": "Q" * 100}, answer]}
    with pytest.warns(UserWarning, match="1 truncated"):
        assert len(encode_rows("qwen3", row, max_tokens=90, overlong="truncate")) == 1
