"""Exports and weight syncs keep the source checkpoint's architecture and tensor names, with any adapter merged in."""

import json
import shutil
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from multimodal_checkpoints import save_multimodal_checkpoint
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import rlmods
from rlmods import InputError, Learner, TransformersWrapper
from rlmods.cli import main
from rlmods.learners.optimizers import OptimizerFactory, adamw, muon
from rlmods.models.loading import load_model
from rlmods.objectives import GRPOLoss
from rlmods.testing import random_batch, tiny_model, tiny_tokenizer

SOURCES = {
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5-tied-sharded": ("qwen3_5", {"tie_word_embeddings": True, "save_options": {"max_shard_size": "500KB"}}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "qwen3_5_moe-fused": ("qwen3_5_moe", {"save_options": {"save_original_format": False}}),
    "gemma3": ("gemma3", {}),
    "llama4": ("llama4", {}),
}


def read_tensors(directory):
    return {name: value for path in Path(directory).glob("*.safetensors") for name, value in load_file(path).items()}


def build_learner(policy):
    return Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-2))


def train_policy(policy):
    learner = build_learner(policy)
    for seed in range(2):
        learner.step(random_batch(seed=seed).exclude("old_log_probs"))
    return learner


def assert_same_log_probs(policy, directory):
    batch = random_batch()
    actual = TransformersWrapper.from_pretrained(directory).log_probs(batch)
    torch.testing.assert_close(actual, policy.log_probs(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize(("model_type", "options"), SOURCES.values(), ids=SOURCES)
def test_a_multimodal_checkpoint_keeps_its_format(model_type, options, lora_rank, compute_reference_log_probs):
    source = save_multimodal_checkpoint("source", model_type, **options)
    Path(source, "preprocessor_config.json").write_text("{}")
    policy = TransformersWrapper.from_pretrained(source, lora_rank=lora_rank)
    learner = train_policy(policy)
    policy.save_pretrained("export")

    original = read_tensors(source)
    exported = read_tensors("export")
    assert exported.keys() == original.keys() and Path("export/preprocessor_config.json").is_file()
    changed = [name for name in original if not torch.equal(original[name], exported[name])]
    assert changed and (model_type == "gemma3" or all("vis" not in name for name in changed))
    configs = [json.loads(Path(directory, "config.json").read_text()) for directory in (source, "export")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    model = AutoModelForImageTextToText.from_pretrained("export")
    batch = random_batch()
    torch.testing.assert_close(compute_reference_log_probs(model, batch), policy.log_probs(batch), atol=1e-4, rtol=0)

    synced = dict(learner.iter_checkpoint_tensors(torch.float32))
    assert {name for name in exported if "language_model" in name} <= synced.keys()
    torch.testing.assert_close(synced, {name: exported[name] for name in synced})


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3", "llama4"])
def test_a_saved_adapter_covers_only_the_language_model_and_merges_into_the_full_checkpoint(model_type):
    source = save_multimodal_checkpoint("source", model_type)
    policy = TransformersWrapper.from_pretrained(source, lora_rank=2)
    train_policy(policy)
    policy.save_pretrained("adapter", merge=False)
    assert not [name for name in read_tensors("adapter") if "vis" in name or "router" in name]
    main(["merge", "adapter", "merged"])
    assert read_tensors("merged").keys() == read_tensors(source).keys()
    assert_same_log_probs(policy, "merged")


def test_an_export_has_one_dtype_and_can_overwrite_its_source():
    source = save_multimodal_checkpoint("source", "qwen3_5")
    names = read_tensors(source).keys()
    TransformersWrapper.from_pretrained(source).save_pretrained(source, save_dtype="bf16")
    assert {name: value.dtype for name, value in read_tensors(source).items()} == dict.fromkeys(names, torch.bfloat16)
    assert AutoModelForImageTextToText.from_pretrained(source).dtype == torch.bfloat16


def test_without_its_source_the_language_model_is_still_saved():
    policy = TransformersWrapper.from_pretrained(save_multimodal_checkpoint("source", "llama4"))
    shutil.rmtree("source")
    with pytest.warns(UserWarning, match="text-only architecture"):
        policy.save_pretrained("export")
    assert_same_log_probs(policy, "export")


@pytest.mark.parametrize("build_optimizer", [adamw, muon])
def test_a_checkpoint_with_adapters_on_the_vision_tower_resumes(build_optimizer):
    def build_gemma_learner(policy):
        optimizer = OptimizerFactory(partial(build_optimizer, head_lr=0, lr=1e-2, weight_decay=0))
        return Learner(policy, GRPOLoss(kl_coef=0.1), optimizer)

    source = save_multimodal_checkpoint("source", "gemma3")
    legacy = build_gemma_learner(load_with_adapter(lora_alpha=4))
    batch = random_batch().exclude("old_log_probs", "ref_log_probs")
    legacy.step(legacy.score(batch.copy()))
    resumed = build_gemma_learner(TransformersWrapper.from_pretrained(source, lora_rank=2))
    resumed.load_state_dict(deepcopy(legacy.state_dict()))
    for learner in (legacy, resumed):
        learner.step(learner.score(batch.copy()))
    torch.testing.assert_close(resumed.log_probs(batch), legacy.log_probs(batch))


def load_with_adapter(**options):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    return TransformersWrapper(get_peft_model(load_model("source"), config), tiny_tokenizer())


@pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers)")
@pytest.mark.parametrize(
    ("family", "is_tied", "options"),
    [
        ("llama", True, {"trainable_token_indices": list(range(100))}),
        ("llama", False, {"trainable_token_indices": {"embed_tokens": list(range(100)), "lm_head": [2, 50]}}),
        ("gemma3_text", True, {"trainable_token_indices": list(range(100))}),
        ("llama", False, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", True, {"fan_in_fan_out": True}),
        ("mixtral", False, {}),
    ],
    ids=["tied-tokens", "untied-tokens", "scaled-tokens", "dora", "conv1d", "fused-experts"],
)
def test_an_adapter_exports_merges_syncs_and_resumes(family, is_tied, options):
    tiny_model(family, tie_word_embeddings=is_tied).save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    policy = load_with_adapter(**options)
    learner = train_policy(policy)
    batch = random_batch()
    expected = policy.log_probs(batch)

    policy.save_pretrained("export")
    policy.save_pretrained("adapter", merge=False)
    main(["merge", "adapter", "merged"])
    for directory in ("export", "adapter", "merged"):
        assert_same_log_probs(policy, directory)
    exported = read_tensors("export")
    assert exported.keys() == read_tensors("source").keys()
    torch.testing.assert_close(dict(learner.iter_checkpoint_tensors(torch.float32)), exported)
    shapes = {name: value.shape for name, value in learner.iter_checkpoint_tensors(torch.float32, shapes_only=True)}
    assert shapes == {name: value.shape for name, value in exported.items()}
    assert torch.equal(policy.log_probs(batch), expected)

    resumed = build_learner(load_with_adapter(**options))
    resumed.load_state_dict(learner.state_dict())
    assert torch.equal(resumed.log_probs(batch), expected)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_sync_cannot_merge_an_adapter_into_one_of_two_tied_layers():
    tiny_model(tie_word_embeddings=True).save_pretrained("source")
    with pytest.raises(InputError, match=r"lm_head\.weight, which is tied"):
        list(build_learner(load_with_adapter(target_modules=["lm_head"])).iter_checkpoint_tensors(torch.float32))


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "FP8 weights"),
        ({"quant_method": "gptq", "bits": 4}, "'gptq'"),
    ],
    ids=["fp8", "gptq"],
)
def test_a_quantized_policy_is_rejected_before_its_weights_load(quantization, cause):
    config = tiny_model().config
    config.quantization_config = quantization
    config.save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    with pytest.raises(InputError, match=cause):
        rlmods.train("source", ["a"], reward_fn=lambda completions: [0] * len(completions), lora={"rank": 2})


def test_a_wrapper_rejects_fp8_weights():
    model = tiny_model()
    model.config.quantization_config = {"quant_method": "fp8"}
    model.config.save_pretrained("source")
    with pytest.raises(InputError, match="FP8 weights"):
        TransformersWrapper.from_pretrained("source")
    with pytest.raises(InputError, match="FP8 weights"):
        TransformersWrapper(model)


def test_saving_over_a_sharded_model_removes_its_index(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    TransformersWrapper(tiny_model(), tiny_tokenizer()).save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
