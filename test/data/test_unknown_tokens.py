"""Text that the tokenizer lacks is an error, or is counted under a policy."""

import string

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlmods import InputError
from rlmods.collectors import Collector, DatasetCollector, Examples
from rlmods.envs import ChatEnv
from rlmods.testing import ScriptedSampler


def build_tokenizer(words=None):
    """Return a tokenizer of ASCII characters, or else of `words`."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "</s>", *(words or string.printable)])}
    model = models.WordLevel(vocabulary, "<unk>") if words else models.BPE(vocabulary, [], unk_token="<unk>")
    tokenizer = Tokenizer(model)
    if words:
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>")


@pytest.mark.parametrize("column", ["prompt", "completion", "system"])
def test_an_offline_row_with_unknown_text_is_an_error(column):
    row = {"prompt": "a <unk>", "completion": "b"}
    with pytest.raises(InputError, match=r"row 2: The tokenizer has no token for \['é'\]"):
        DatasetCollector([row, row | {column: "café"}], build_tokenizer())


@pytest.mark.parametrize("prompt", ["café", [{"role": "user", "content": "café"}]])
def test_an_online_prompt_with_unknown_text_is_an_error_before_sampling(prompt):
    with pytest.raises(InputError, match=r"row 2: The tokenizer has no token for \['é'\]"):
        Collector(ChatEnv(["cafe", prompt]), ScriptedSampler("a", build_tokenizer()))


def test_a_word_of_known_characters_can_be_unknown():
    with pytest.raises(InputError, match=r"row 2: .*\['ba'\]"):
        DatasetCollector([{"text": "ab"}, {"text": "ba"}], build_tokenizer(["ab"]))


@pytest.mark.parametrize(("policy", "expected_ids"), [("drop", [0]), ("keep", [0, 1])])
def test_rows_with_unknown_text_are_counted_under_a_policy(policy, expected_ids):
    tokenizer = build_tokenizer()
    texts = ["cafe", "café"]
    with pytest.warns(UserWarning, match="1 of the 2 rows have text that the tokenizer lacks"):
        offline = DatasetCollector(Examples(texts, unknown_tokens=policy), tokenizer, shuffle=False)
    with pytest.warns(UserWarning, match="1 of 2 prompts have text that the tokenizer lacks"):
        online = Collector(ChatEnv(texts, unknown_tokens=policy), ScriptedSampler("a", tokenizer), group_size=1)
    for collector in (offline, online):
        assert sorted(index for batch in collector for index in batch["prompt_id"].tolist()) == expected_ids
    assert (offline.metrics["rows/unknown_tokens"], offline.metrics["rows/dropped"]) == (1, 2 - len(expected_ids))
