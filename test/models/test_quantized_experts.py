import weakref
from copy import deepcopy
from functools import partial

import peft
import pytest
import torch
from hybrid_models import build_hybrid_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlmods
from rlmods import TransformersWrapper
from rlmods.kernels.quantized_matmul import dequantize_matrix, quantize_matrix
from rlmods.models import quantized_experts
from rlmods.models.loading import load_model
from rlmods.models.quantized_layers import dequantize_layers, quantize_layers
from rlmods.models.trainable import add_lora
from rlmods.testing import random_batch, tiny_model, tiny_tokenizer

ROWS = [{"prompt": "a", "completion": "bcd"}, {"prompt": "e", "completion": "fg"}]
QWEN3_MOE = {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def build_model(family):
    return tiny_model(family, **QWEN3_MOE) if family == "qwen3_moe" else build_hybrid_model(family)


def get_expert_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3}


def compute_gradients(model, log_probs):
    return torch.autograd.grad(log_probs.sum(), [weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "nf4"), ("gpt_oss", "int8"), ("llama4_text", "nf4")])
def test_each_expert_is_quantized_like_a_linear_layer(family, method):
    model = build_model(family)
    expected = {}
    for name, weight in get_expert_weights(model).items():
        matrices = weight if family == "qwen3_moe" else weight.mT
        rounded = torch.stack(
            [dequantize_matrix(quantize_matrix(matrix, method), torch.float32) for matrix in matrices]
        )
        expected[name] = rounded if family == "qwen3_moe" else rounded.mT
    quantize_layers(model, method)
    assert expected and not get_expert_weights(model)
    dequantize_layers(model)
    torch.testing.assert_close(get_expert_weights(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "method"), [("gpt_oss", "nf4"), ("llama4_text", "int8"), ("qwen3_moe", None)])
def test_adapters_on_experts_equal_those_of_peft_and_save_no_dense_weight(family, method, compute_reference_log_probs):
    model = build_model(family)
    expert_size = min(weight.numel() for weight in get_expert_weights(model).values())
    stored_addresses = {weight.data_ptr() for weight in model.parameters()} if method is None else set()
    if method:
        quantize_layers(model, method)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    with quantized_experts.expose_expert_parameters(model):
        model = peft.get_peft_model(model, config)
    policy = TransformersWrapper(model, tiny_tokenizer())
    dense_model = deepcopy(policy.model)
    dequantize_layers(dense_model)
    batch = policy.generate(["ab", "ac"], samples=2, max_new_tokens=4, seed=0)

    def check_saved_tensor(tensor):
        is_expert_weight = tensor.ndim == 3 and len(tensor) == 4 and min(tensor.shape[1:]) > 8
        assert not (is_expert_weight and tensor.numel() >= expert_size) or tensor.data_ptr() in stored_addresses
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(check_saved_tensor, lambda tensor: tensor):
        actual = policy(batch)["log_probs"]
        with pytest.raises(AssertionError):  # PEFT saves the merged weights.
            compute_reference_log_probs(deepcopy(dense_model), batch)
    expected = compute_reference_log_probs(dense_model, batch)
    assert_close((actual, batch["sample_log_probs"]), (expected, expected))
    assert_close(compute_reference_log_probs(policy.model, batch), expected)
    assert_close(compute_gradients(policy.model, actual), compute_gradients(dense_model, expected))
    with policy.model.disable_adapter(), dense_model.disable_adapter():
        assert_close(policy.log_probs(batch), compute_reference_log_probs(dense_model, batch))


def test_loading_holds_the_dense_weight_of_one_projection_at_a_time(monkeypatch):
    model = build_model("qwen3_moe")
    model.save_pretrained("source")
    dense_weights = []
    quantize_weight = quantized_experts._quantize_weight

    def record_weight(experts, weight, *args):
        assert not any(reference() is not None for reference in dense_weights)
        assert experts.down_proj.is_meta or experts.gate_up_proj.is_meta
        dense_weights.append(weakref.ref(weight.untyped_storage()))
        return quantize_weight(experts, weight, *args)

    with monkeypatch.context() as patch:
        patch.setattr(quantized_experts, "_quantize_weight", record_weight)
        loaded = load_model("source", quantization="nf4")
    quantize_layers(model, "nf4")
    assert len(dense_weights) == 4
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_run_resumes_and_exports_the_policy_that_it_trained(family, compute_reference_log_probs):
    build_model(family).save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    options = {"recipe": "sft", "quantization": "nf4", "lora": {"rank": 2}, "optimizer": {"lr": 1e-2}}
    train = partial(rlmods.train, "source", ROWS, progress=False, output_dir="run", **options)
    train(steps=1)
    trainer = train(steps=3, resume=True)
    assert trainer.metrics[-1]["loss"] < trainer.metrics[0]["loss"] - 0.1
    batch = random_batch()
    expected = trainer.policy.log_probs(batch)
    assert_close(compute_reference_log_probs(AutoModelForCausalLM.from_pretrained("run/model"), batch), expected)
    assert_close(TransformersWrapper.from_pretrained("run/adapter").log_probs(batch), expected)
    rlmods.export_checkpoint("run", "exported")
    tensors = load_file("run/model/model.safetensors")
    assert tensors.keys() == load_file("source/model.safetensors").keys()
    assert_close(load_file("exported/model.safetensors"), tensors)
    assert_close(dict(trainer.learner.iter_checkpoint_tensors(torch.float32)), tensors)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "compile"), [("fp32", False), ("bf16", True)])
@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "nf4"), ("gpt_oss", "int8"), ("llama4_text", "nf4")])
def test_quantized_experts_replay_cuda_graphs(family, method, precision, compile, compute_reference_log_probs):
    build_model(family).save_pretrained("source")
    model = add_lora(load_model("source", quantization=method, device="cuda").cuda(), 4)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    dense_model = deepcopy(model)
    dequantize_layers(dense_model)
    policy = TransformersWrapper(model, tiny_tokenizer(), precision=precision, compile=compile)
    batch = policy.generate(["Hello " * 20 + name for name in ("a", "bc")], samples=4, max_new_tokens=40, seed=0)
    log_probs = policy(batch)["log_probs"]
    assert policy.describe_kernels()["decode_step"] == "CUDA graph"
    expected = compute_reference_log_probs(dense_model.cpu(), batch.cpu())
    for actual in log_probs, batch["sample_log_probs"]:
        errors = (actual.cpu() - expected)[batch["action_mask"].cpu()].abs()
        assert errors.max() < 1e-3 if precision == "fp32" else errors.median() < 0.05
    gradients = [
        torch.cat([gradient.flatten().cpu() for gradient in compute_gradients(*arguments)])
        for arguments in ((model, log_probs), (dense_model, expected))
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > (0.9999 if precision == "fp32" else 0.9)
