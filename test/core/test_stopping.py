import pytest

from rlmods import Reply, Sampling
from rlmods.core.stopping import StopConditions
from rlmods.testing import tiny_tokenizer


@pytest.mark.parametrize("chunk_size", [1, 2, 6])
@pytest.mark.parametrize(
    ("model_end", "request_end", "stop", "expected_text", "is_truncated"),
    [
        ("", "", (), "abcdef", True),
        ("c", "", (), "abc", False),
        ("e", "b", (), "ab", False),
        ("f", "", (), "abcdef", False),
        ("e", "", ("xy", "bc"), "abc", False),
        ("b", "", "cd", "ab", False),
    ],
)
def test_a_completion_ends_at_the_first_condition(
    chunk_size, model_end, request_end, stop, expected_text, is_truncated
):
    tokenizer = tiny_tokenizer()
    tokens, model_end_tokens, end_tokens = (
        tokenizer.encode(text, add_special_tokens=False) for text in ("abcdef", model_end, request_end)
    )
    sampling = Sampling(max_new_tokens=6, stop=stop, end_tokens=end_tokens)
    conditions = StopConditions(sampling, model_end_tokens, tokenizer)
    completion = Reply([], [], [], truncated=False)
    chunks = (tokens[start : start + chunk_size] for start in range(0, len(tokens), chunk_size))
    assert any(conditions.append(completion, chunk, [-1.0] * len(chunk), version=3) for chunk in chunks)
    length = len(expected_text)
    assert completion == Reply(tokens[:length], [-1.0] * length, [3] * length, is_truncated)
