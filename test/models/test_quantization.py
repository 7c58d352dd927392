import json
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
from hybrid_models import build_hybrid_model
from multimodal_checkpoints import save_multimodal_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import rlmods
from rlmods import InputError, Learner, TransformersWrapper
from rlmods.cli import main
from rlmods.kernels.quantized_matmul import (
    count_quantized_bytes,
    dequantize_matrix,
    import_bitsandbytes,
    load_nf4_code,
    quantize_matrix,
)
from rlmods.models.quantization import read_base_quantization
from rlmods.models.quantized_layers import dequantize_layers, find_quantized_layers, quantize_layers
from rlmods.models.trainable import add_lora
from rlmods.models.trainable_state import compute_frozen_checksum
from rlmods.objectives import GRPOLoss
from rlmods.testing import random_batch, tiny_model, tiny_tokenizer

METHODS = pytest.mark.parametrize("method", ["nf4", "int8"])
HYBRIDS = ["qwen3_5_text", "qwen3_next", "nemotron_h", "llama4_text", "gpt_oss"]
ROWS = [{"prompt": "a", "completion": "bcd"}, {"prompt": "e", "completion": "fg"}]
# Appendix E of the QLoRA paper, rounded.
NF4_VALUES = [-1, -0.69619, -0.52507, -0.39492, -0.28444, -0.18477, -0.09105, 0]
NF4_VALUES += [0.07958, 0.16093, 0.24611, 0.33792, 0.44071, 0.56262, 0.72296, 1]


def build_qlora_model(method, family="llama"):
    model = build_hybrid_model(family) if family in HYBRIDS else tiny_model(family)
    quantize_layers(model, method)
    return randomize_adapter(add_lora(model, 4))


def randomize_adapter(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05, generator=generator)
    return model


def compute_gradients(model, log_probs):
    return torch.autograd.grad(log_probs.sum(), [weight for weight in model.parameters() if weight.requires_grad])


@METHODS
def test_a_quantized_matrix_has_the_nearest_representable_values(method):
    matrix = torch.randn(48, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-7, 5, 48)[:, None]
    matrix[3] = 0
    blocks = matrix.view(-1, 64) if method == "nf4" else matrix
    scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30)
    grid = torch.tensor(NF4_VALUES) if method == "nf4" else torch.arange(-127, 128) / 127
    smallest_errors = ((blocks / scales)[..., None] - grid).abs().amin(-1)
    quantized = quantize_matrix(matrix, method)
    errors = (dequantize_matrix(quantized, torch.float32).view_as(blocks) - blocks).abs() / scales
    torch.testing.assert_close(errors, smallest_errors, rtol=0, atol=2e-5 if method == "nf4" else 2e-3)
    assert quantized.values.nbytes + quantized.scales.nbytes == count_quantized_bytes(48, 128, method)


def test_nf4_codes_and_scales_equal_those_of_bitsandbytes():
    matrix = torch.randn(1100, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-40, 9, 1100)[:, None]
    code = load_nf4_code(matrix.device)
    matrix[0] = 0
    matrix[1, :16] = torch.cat([code[-1:], (code[:-1] + code[1:]) / 2])  # Ties between two codes.
    quantized = quantize_matrix(matrix, "nf4")
    values, scales = torch.ops.bitsandbytes.quantize_4bit(matrix, 64, "nf4", torch.uint8)
    assert torch.equal(quantized.values, values) and torch.equal(quantized.scales, scales.view(torch.int32))


@pytest.mark.parametrize(
    ("method", "family", "checkpointed"),
    [("nf4", "llama", False), ("int8", "qwen2", True), ("nf4", "gpt2", True), ("int8", "mixtral", False)]
    + [("nf4", family, False) for family in HYBRIDS],
)
def test_log_probs_and_gradients_equal_those_of_the_dequantized_model(
    method, family, checkpointed, compute_reference_log_probs
):
    policy = TransformersWrapper(
        build_qlora_model(method, family), tiny_tokenizer(), gradient_checkpointing=checkpointed
    )
    dense_model = deepcopy(policy.model)
    dequantize_layers(dense_model)
    assert policy.path == "tree" and find_quantized_layers(policy.model) and not find_quantized_layers(dense_model)
    assert not any("experts." in name and weight.ndim == 3 for name, weight in policy.model.named_parameters())
    batch = policy.generate(["ab", "ac"], samples=2, max_new_tokens=6, seed=0)
    actual, expected = policy(batch)["log_probs"], compute_reference_log_probs(dense_model, batch)
    assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    assert_close(actual, expected)
    assert_close(batch["sample_log_probs"], expected)
    assert_close(compute_gradients(policy.model, actual), compute_gradients(dense_model, expected))


def test_the_sampler_the_learner_and_the_reference_share_one_quantized_base():
    policy = TransformersWrapper(build_qlora_model("nf4"))
    learner = Learner(policy, GRPOLoss(kl_coef=0.1), partial(torch.optim.SGD, lr=0.1))
    replica_layers = find_quantized_layers(policy.create_replica().model)
    layers = find_quantized_layers(policy.model)
    assert len(layers) == 14
    assert all(a.quantized_weight is b.quantized_weight for a, b in zip(layers, replica_layers, strict=True))
    state = learner.state_dict()
    assert all("lora_" in name for name in [*state["weights"], *state["reference"]["start"]])

    saved_shapes = set()

    def record_shape(tensor):
        saved_shapes.add(tuple(tensor.shape) if tensor.is_floating_point() else None)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_shape, lambda tensor: tensor):
        policy(rlmods.make_batch([[5, 6]], [[7, 8, 9]]))
    assert saved_shapes and not saved_shapes & {(64, 32), (32, 64), (32, 32)}


def test_importing_bitsandbytes_requests_no_kernel_from_the_hub(monkeypatch, tmp_path):
    """The stub makes the request that bitsandbytes makes only on a CPU with AVX512-BF16."""
    import_bitsandbytes()
    stub = "try:\n    from kernels import get_kernel\n    get_kernel()\nexcept ImportError:\n    is_stub = True\n"
    (tmp_path / "bitsandbytes.py").write_text(stub)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setitem(sys.modules, "kernels", kernels := Mock())
    import_bitsandbytes.__wrapped__()
    kernels.get_kernel.assert_not_called()
    assert sys.modules["bitsandbytes"].is_stub and sys.modules["kernels"] is kernels


def test_experts_that_the_kernels_do_not_support_stay_dense_with_a_warning():
    with pytest.warns(UserWarning, match="experts stay unquantized"):
        quantize_layers(tiny_model("mixtral", intermediate_size=60), "nf4")


def test_quantized_layers_are_compiled_on_the_gpu_path(emulated_gpu):
    model = build_qlora_model("nf4", "mixtral")
    batch = random_batch()
    expected = TransformersWrapper(deepcopy(model), precision="fp16", compile=False)
    policy = TransformersWrapper(model, precision="fp16")
    results = [wrapper(batch)["log_probs"] for wrapper in (policy, expected)]
    torch.testing.assert_close(*results, atol=0.05, rtol=0)
    gradients = [
        torch.cat([*map(torch.flatten, compute_gradients(w.model, r))])
        for w, r in zip((policy, expected), results, strict=True)
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.999
    assert policy.describe_kernels()["layers"] == "compiled" and len(emulated_gpu.graphs) == 1


def test_a_qlora_run_resumes_and_saves_the_policy_that_it_trained(model_dir, compute_reference_log_probs):
    """test_quantized_experts.py covers nf4."""
    options = {"recipe": "sft", "quantization": "int8", "lora": {"rank": 4}, "optimizer": {"lr": 1e-2}}
    train = partial(rlmods.train, model_dir, ROWS, progress=False, **options)
    uninterrupted = train(steps=4)
    train(steps=2, output_dir="run")
    trainer = train(steps=4, output_dir="run", resume=True)
    assert trainer.metrics[-1]["loss"] == uninterrupted.metrics[-1]["loss"] < trainer.metrics[0]["loss"] - 0.2
    batch = random_batch()
    expected = trainer.policy.log_probs(batch)
    assert "quantization_config" not in json.loads(Path("run/model/config.json").read_text())
    exported = AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(compute_reference_log_probs(exported, batch), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(TransformersWrapper.from_pretrained("run/adapter").log_probs(batch), expected)
    torch.testing.assert_close(dict(trainer.learner.iter_checkpoint_tensors(torch.float32)), exported.state_dict())

    dense_learner = Learner(TransformersWrapper.from_pretrained(model_dir, lora_rank=4), GRPOLoss(), torch.optim.AdamW)
    with pytest.raises(InputError, match="frozen weights"):
        dense_learner.load_state_dict(trainer.learner.state_dict())


def test_a_merged_qlora_adapter_is_not_rounded_away_by_the_same_quantization(model_dir):
    train = partial(rlmods.train, dataset=ROWS, recipe="sft", steps=1, progress=False, quantization="nf4")
    train(model_dir, lora={"rank": 2}, output_dir="run")
    main(["merge", "run", "merged"])
    checkpoint = "run/checkpoints/step-000001"
    for source in ("run/model", "merged", checkpoint):
        with pytest.raises(InputError, match=f"would undo most of the training of '.*{source}'"):
            train(source, lora={"rank": 4})
    assert find_quantized_layers(train(checkpoint, lora={"rank": 2}).policy)
    assert not find_quantized_layers(TransformersWrapper.from_pretrained("run/model"))
    assert find_quantized_layers(TransformersWrapper.from_pretrained("run/model", lora_rank=2, quantization="int8"))


def test_an_edited_quantization_file_is_read_or_rejected_with_its_path():
    file = Path("quantization.json")
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text('{\r\n  "quantization": "int8"\r\n}', encoding)
        assert read_base_quantization(file) == "int8"
    for text in ("", "[]", "{}", '{"quantization": ""}', '{"quantization": null}', '{"quantization": "NF4"}'):
        file.write_text(text)
        with pytest.raises(InputError, match=r"^quantization\.json .*nf4"):
            read_base_quantization(file)


def test_the_frozen_checksum_depends_on_the_scales_but_not_on_how_a_device_rounded_the_codes():
    policy = TransformersWrapper(build_qlora_model("nf4"))
    expected = compute_frozen_checksum(policy)
    layer = find_quantized_layers(policy)[0]
    layer.quantized_weight[0] ^= 1
    assert compute_frozen_checksum(policy) == expected
    layer.scales.view(torch.float32).mul_(1.01)
    assert compute_frozen_checksum(policy) != expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("gpt2", {"load_in_4bit": True}),
        ("mistral", {"load_in_8bit": True}),
    ],
    ids=["nested nf4", "fp4", "int8"],
)
def test_a_bitsandbytes_checkpoint_trains_on_its_own_weights(family, settings, compute_reference_log_probs):
    tiny_model(family).save_pretrained("dense")
    load = partial(AutoModelForCausalLM.from_pretrained, device_map="cpu")
    load("dense", quantization_config=BitsAndBytesConfig(**settings)).save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    batch = random_batch()
    expected = compute_reference_log_probs(load("source").dequantize(), batch)
    assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    assert_close(TransformersWrapper.from_pretrained("source").log_probs(batch), expected)

    options = {"recipe": "sft", "steps": 2, "optimizer": {"lr": 1e-2}, "progress": False}
    with pytest.raises(InputError, match=r"lora\.rank"):
        rlmods.train("source", ROWS, **options)
    peft_model = peft.get_peft_model(
        load("source"), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
    for model, lora in [("source", {"rank": 4}), (peft_model, {})]:
        trainer = rlmods.train(model, ROWS, lora=lora, **options)
        trained = trainer.policy.log_probs(batch)
        assert (trained - expected).abs().max() > 0.01
        assert_close(compute_reference_log_probs(load(trainer.run.folder / "model"), batch), trained)
        assert_close(TransformersWrapper.from_pretrained(trainer.run.folder / "adapter").log_probs(batch), trained)
    rlmods.export_checkpoint(trainer.run.folder, "exported")
    assert_close(compute_reference_log_probs(load("exported"), batch), trained)


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["nested nf4", "int8"],
)
def test_a_multimodal_bitsandbytes_checkpoint_is_exported_dense_with_its_vision_tower(settings):
    load = partial(AutoModelForImageTextToText.from_pretrained, device_map="cpu")
    dense_dir = save_multimodal_checkpoint("dense", "qwen3_5")
    load(dense_dir, quantization_config=BitsAndBytesConfig(**settings)).save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    TransformersWrapper.from_pretrained("source", lora_rank=2).save_pretrained("exported")
    assert load_file("exported/model.safetensors").keys() == load_file("dense/model.safetensors").keys()
    torch.testing.assert_close(load("exported").state_dict(), load("source").dequantize().state_dict())


def test_an_mxfp4_checkpoint_trains_on_its_decoded_weights(compute_reference_log_probs):
    model = build_hybrid_model("gpt_oss")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    tensors = load_file("source/model.safetensors")
    e2m1_values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            expert_count, input_size, output_size = tensors.pop(name).shape
            codes = torch.randint(16, (expert_count, output_size, input_size // 32, 32), generator=generator)
            exponents = torch.randint(-6, -3, codes.shape[:3], generator=generator)
            values = torch.cat([e2m1_values, -e2m1_values])[codes] * 2.0 ** exponents[..., None]
            weight.data = values.flatten(2).mT.contiguous()
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            tensors[f"{name}_scales"] = (exponents + 127).byte()
    save_file(tensors, "source/model.safetensors")
    batch = random_batch()
    options = {"recipe": "sft", "steps": 1, "lora": {"rank": 2}, "optimizer": {"lr": 0}, "progress": False}
    trainer = rlmods.train("source", ROWS, **options)
    exported = AutoModelForCausalLM.from_pretrained(trainer.run.folder / "model")
    for actual in (trainer.policy.log_probs(batch), compute_reference_log_probs(exported, batch)):
        torch.testing.assert_close(actual, compute_reference_log_probs(model, batch), atol=1e-4, rtol=0)
