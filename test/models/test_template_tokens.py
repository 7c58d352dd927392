"""A base model whose template ends turns with another token than its EOS token."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from chat_templates import load_template_tokenizer
from transformers import AutoModelForCausalLM

import rlmods
from rlmods import TransformersWrapper, make_batch
from rlmods.models.template_tokens import find_untrained_token_ids
from rlmods.models.trainable import add_lora
from rlmods.testing import tiny_model, tiny_tokenizer


def build_base_model(family="llama", **options):
    tokenizer = load_template_tokenizer("qwen2_base")
    model = tiny_model(family, vocab_size=len(tokenizer), max_position_embeddings=512, **options)
    stop_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model.get_output_embeddings().weight.data[stop_id] = 0
    return model, tokenizer, stop_id


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_learns_the_stop_token_and_the_export_stops_at_it(is_tied):
    model, tokenizer, stop_id = build_base_model(tie_word_embeddings=is_tied)
    options = {"steps": 40, "lora": {"rank": 4}, "optimizer": {"lr": 2e-2}, "output_dir": "run", "progress": False}
    trainer = rlmods.train(model, [{"prompt": "Q", "completion": "A"}], recipe="sft", tokenizer=tokenizer, **options)
    (row,) = trainer.policy.generate("Q", temperature=0)
    assert row["tokens"][row["action_mask"]].tolist() == [*tokenizer.encode("A"), stop_id]
    assert row["sample_log_probs"][-1].exp() > 0.9
    prompt = row["tokens"][~row["action_mask"]][None]
    output = AutoModelForCausalLM.from_pretrained("run/model").generate(prompt, max_new_tokens=9, do_sample=False)
    assert output[0].tolist() == row["tokens"].tolist()
    (reloaded,) = TransformersWrapper.from_pretrained("run/model").generate("Q", temperature=0)
    torch.testing.assert_close(reloaded["sample_log_probs"], row["sample_log_probs"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "is_tied"), [("llama", False), ("llama", True), ("gemma2", True), ("gptj", False)])
def test_rowwise_layers_match_the_values_and_gradients_of_peft(family, is_tied, compute_reference_log_probs):
    model, tokenizer, stop_id = build_base_model(family, tie_word_embeddings=is_tied)
    model = add_lora(model, 2, tokenizer=tokenizer)
    for name, weight in model.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data.normal_(std=0.1)
    reference = deepcopy(model).eval()
    policy = TransformersWrapper(model, tokenizer)
    batch = make_batch([[5, stop_id, 6], [7, 8]], [[9, stop_id], [stop_id, 4, 5]])
    results = []
    for module, log_probs in (
        (model, policy(batch.copy())["log_probs"]),
        (reference, compute_reference_log_probs(reference, batch)),
    ):
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        results.append([log_probs, *torch.autograd.grad(log_probs.sum(), weights)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert policy.path == "tree"


@pytest.mark.parametrize("state", ["zero", "duplicate", "mean"])
def test_an_untrained_row_is_found_when_the_stop_token_is_known(state):
    model = tiny_model()
    tokenizer = tiny_tokenizer()
    assert find_untrained_token_ids(model, tokenizer) == []
    weight = model.get_output_embeddings().weight.data
    weight += 0.05
    weight[1] = {"zero": 0, "duplicate": weight[0] + 1e-4, "mean": weight.mean(0)}[state]
    assert find_untrained_token_ids(model, tokenizer) == [1]


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_resumed_run_trains_the_same_rows(is_format_1):
    model, tokenizer, _ = build_base_model()
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")

    def train(output_directory, steps, **options):
        options = {"recipe": "sft", "lora.rank": 2, "steps": steps, "output_dir": output_directory} | options
        return rlmods.train("base", [{"prompt": "Q", "completion": "A"}], **options).policy.model.state_dict()

    option = {"lora.train_template_tokens": not is_format_1}
    expected = train("uninterrupted", 2, **option)
    train("resumed", 1, **option)
    if is_format_1:
        for path in Path("resumed").rglob("config.yaml"):
            path.write_text(path.read_text().replace("  train_template_tokens: false\n", ""))
            assert "train_template_tokens" not in path.read_text()
    torch.testing.assert_close(train("resumed", 2, resume=True), expected, atol=0, rtol=0)
    assert any("trainable_tokens" in name for name in expected) != is_format_1
