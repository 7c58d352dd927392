import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer, pipeline

from rlmods import ClassifierWrapper, InputError, TransformersWrapper
from rlmods.envs import ModelReward
from rlmods.testing import random_batch, tiny_model, tiny_tokenizer

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def create_classifier(family, per_step=False, label_count=1):
    overrides = {"is_decoder": False, "intermediate_size": 64} if family == "bert" else {}
    config = tiny_model(family, **overrides).config
    config.num_labels = 2 if per_step else label_count
    auto_class = AutoModelForTokenClassification if per_step else AutoModelForSequenceClassification
    return auto_class.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "per_step", "path"),
    [
        *((family, per_step, "tree") for family in ("llama", "gpt2", "gemma2") for per_step in (False, True)),
        ("bert", False, "plain"),
        ("bert", True, "plain"),
    ],
)
def test_scores_and_gradients_match_transformers(family, per_step, path):
    model = create_classifier(family, per_step)
    wrapper = ClassifierWrapper(model)
    batch = random_batch()
    attention_mask = batch["attention_mask"]
    scores = wrapper(batch)["scores"]
    actual = scores[attention_mask] if per_step else scores[torch.arange(len(batch)), attention_mask.sum(1) - 1]
    logits = torch.cat([model(row["tokens"][row["attention_mask"]][None]).logits[0] for row in batch.unbind(0)])
    expected = logits.diff()[:, 0] if per_step else logits
    results = (
        [output, *torch.autograd.grad(output.mean(), [*model.parameters()], materialize_grads=True)]
        for output in (actual, expected)
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert wrapper.path == path and not scores[~attention_mask].any()


def test_a_zero_initialized_head_does_not_select_the_tree_path():
    model = create_classifier("bert", per_step=True)
    torch.nn.init.zeros_(model.classifier.weight)
    assert ClassifierWrapper(model).path == "plain"


def test_hub_classifier_probabilities_match_the_pipeline():
    texts = ["A warm, funny and moving film.", "Dull.", "It has a beginning and an end, I suppose."]
    expected = [
        {entry["label"]: entry["score"] for entry in entries}
        for entries in pipeline(model=SENTIMENT_MODEL, top_k=None)(texts)
    ]
    for label, name in (None, "POSITIVE"), ("negative", "NEGATIVE"):
        scores = ModelReward(SENTIMENT_MODEL, label=label).score(completions=texts)
        assert scores == pytest.approx([score_by_label[name] for score_by_label in expected], abs=1e-5)


def test_more_than_two_labels_require_the_label_argument():
    model = create_classifier("llama", label_count=3)
    tokenizer = tiny_tokenizer(None)
    with pytest.raises(InputError, match="several labels"):
        ModelReward(model, tokenizer)
    with pytest.raises(InputError, match="its own label"):
        ModelReward(ClassifierWrapper(model, tokenizer, label=0), label=1)
    expected = model(**tokenizer("Q\n\nA", return_tensors="pt")).logits.softmax(-1)[0, 1].item()
    assert ModelReward(model, tokenizer, label=1).score(prompts=["Q"], completions=["A"]) == pytest.approx([expected])


def test_the_template_argument_overrides_the_chat_template():
    model = create_classifier("llama")
    tokenizer = tiny_tokenizer()
    for template, text in (None, "<s>user: Q</s>\nassistant: {A}</s>\n"), ("{x} {completion}/{prompt}", "{x} {A}/Q"):
        score = ModelReward(model, tokenizer, template=template).score(prompts=["Q"], completions=["{A}"])
        assert score == pytest.approx(model(**tokenizer(text, return_tensors="pt")).logits[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("tokenizer_pad", [None, "</s>"])
@pytest.mark.parametrize("config_pad", [None, "<pad>", "</s>", "!"])
@pytest.mark.parametrize("turn_end", ["</s>", ""])
def test_the_pooled_position_matches_transformers(tokenizer_pad, config_pad, turn_end):
    model = create_classifier("llama")
    tokenizer = tiny_tokenizer("{% for message in messages %}{{ message.content }}" + turn_end + "{% endfor %}")
    tokenizer.pad_token = tokenizer_pad
    model.config.pad_token_id = config_pad and tokenizer.convert_tokens_to_ids(config_pad)
    text = f"Q{turn_end}Yes!!{turn_end}"
    inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")
    expected = pytest.approx(model(**inputs).logits[0].tolist(), abs=1e-5)
    reward = ModelReward(model, tokenizer)
    assert reward.score(prompts=["Q"], completions=["Yes!!"]) == expected
    reward.classifier.save_pretrained("saved")
    assert AutoModelForSequenceClassification.from_pretrained("saved")(**inputs).logits[0].tolist() == expected
    assert "!" not in AutoTokenizer.from_pretrained("saved").all_special_tokens


def test_a_new_head_gets_a_pad_token_for_batches():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained("base")
    tiny_model().save_pretrained("base")
    wrapper = ClassifierWrapper.from_pretrained("base")
    assert wrapper.model.config.pad_token_id == wrapper.tokenizer.pad_token_id == tokenizer.eos_token_id


def test_a_process_reward_is_the_lowest_probability_of_a_step():
    model = create_classifier("llama", per_step=True)
    tokenizer = tiny_tokenizer(None)
    step_probabilities = model(**tokenizer("Q\n\nab\ncd\n", return_tensors="pt")).logits.softmax(-1)[0, [5, 8], 1]
    for template in None, "{chat}":
        score = ModelReward(model, tokenizer, template=template).score(prompts=["Q"], completions=["ab\n\ncd"])
        assert score == pytest.approx([step_probabilities.min().item()], abs=1e-5)


def test_an_overlong_text_warns_and_gets_nan_or_is_truncated():
    model = create_classifier("llama")
    texts = ["short", "x" * 600]
    with pytest.warns(UserWarning, match="1 of 2 texts exceed 512 tokens, and have no reward"):
        short_score, long_score = ModelReward(model, tiny_tokenizer(None)).score(completions=texts)
    with pytest.warns(UserWarning, match="1 of 3 texts exceed 512 tokens, and are cut"):
        truncated_scores = ModelReward(model, tiny_tokenizer(None), truncate=True).score(
            completions=[*texts, "x" * 512]
        )
    assert math.isnan(long_score) and truncated_scores[:2] == pytest.approx(
        [short_score, truncated_scores[2]], abs=1e-5
    )


def test_a_classifier_with_other_labels_gets_a_new_head_to_train():
    ClassifierWrapper(create_classifier("llama", label_count=3), tiny_tokenizer(), label=0).save_pretrained("three")
    assert ClassifierWrapper.from_pretrained("three", per_step=False).model.config.num_labels == 1


def test_a_model_of_the_wrong_task_type_is_rejected(model_dir):
    with pytest.raises(InputError, match="is no classifier"):
        ModelReward(model_dir)
    ClassifierWrapper.from_pretrained(model_dir).save_pretrained("scorer")
    with pytest.raises(InputError, match="is a classifier, not a language model"):
        TransformersWrapper.from_pretrained("scorer")
