"""`History`: assistant masks, prompt tokens and message validation."""

from itertools import groupby

import pytest
from hypothesis import given
from tokenizers.processors import TemplateProcessing

from rlmods import History, InputError
from rlmods.testing import tiny_tokenizer
from rlmods.testing.strategies import histories

CHAT = History(
    {"role": role, "content": text}
    for role, text in [("user", "Say yes"), ("assistant", "yes"), ("user", "yes again"), ("assistant", "yes again")]
)
REASONING_DROPPING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content if loop.last else m.content.split('|')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
INST_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST_TEMPLATE] {{ m.content }} [/INST_TEMPLATE]"
    "{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)


def decode_masked_spans(history, tokenizer):
    """Return the text of each run of consecutive tokens that the assistant mask selects."""
    spans = groupby(zip(*history.tokenize(tokenizer), strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in span]) for is_target, span in spans if is_target]


def test_mask_selects_assistant_messages_and_their_stop_tokens(smol_tokenizer):
    assert "generation %}" not in smol_tokenizer.chat_template
    assert decode_masked_spans(CHAT, smol_tokenizer) == ["yes<|im_end|>", "yes again<|im_end|>"]
    assert CHAT.tokenize(smol_tokenizer)[0] == smol_tokenizer.apply_chat_template(CHAT.messages)["input_ids"]


def test_mask_without_a_generation_prompt_or_a_template():
    assert decode_masked_spans(CHAT, tiny_tokenizer(INST_TEMPLATE)) == [" yes </s>", " yes again </s>"]
    assert decode_masked_spans(CHAT, tiny_tokenizer(None)) == ["yes</s>", "yes again</s>"]


def test_mask_under_a_template_that_rewrites_earlier_turns():
    chat = History({**message, "content": f"hmm|{message['content']}"} for message in CHAT)
    assert decode_masked_spans(chat, tiny_tokenizer(REASONING_DROPPING_TEMPLATE)) == ["yes</s>", "hmm|yes again</s>"]


@given(histories())
def test_mask_selects_exactly_the_assistant_messages(history):
    completions = [message["content"] + "</s>" for message in history if message["role"] == "assistant"]
    assert decode_masked_spans(history, tiny_tokenizer()) == completions


@pytest.mark.parametrize("options", [{}, {"chat_template": None}])
def test_token_ids_have_exactly_one_bos_token(options):
    tokenizer = tiny_tokenizer(**options)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    assert tokenizer.encode("x")[0] == 1
    assert History("x").prompt_tokens(tokenizer).count(1) == CHAT.tokenize(tokenizer)[0].count(1) == 1


def test_an_empty_prompt_encodes_to_the_bos_token():
    assert History("").prompt_tokens(tiny_tokenizer(None)) == [1]


def test_prompt_and_completion_split_at_the_last_assistant_message():
    assert (CHAT.prompt, CHAT.completion) == ("Say yes\nyes\nyes again", "yes again")


@pytest.mark.parametrize(
    ("message", "error_pattern"),
    [
        ({"from": "human"}, "must look like"),
        ({"role": "usr"}, "Did you mean 'user'"),
        ({"role": "user"}, "must be text"),
    ],
)
def test_an_invalid_message_raises_input_error(message, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        History([message])
