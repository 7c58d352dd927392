"""Multimodal checkpoints used for text, on real vLLM. An engine takes long to start, so each serves several tests."""

import shutil
from functools import partial

import pytest
import torch
from multimodal_checkpoints import save_multimodal_checkpoint
from peft import IA3Config, LoraConfig, get_peft_model

import rlmods
from rlmods import InputError, Learner, Sampling, TransformersWrapper, VLLMWrapper, WorkerLost, make_batch
from rlmods.collectors import Collector, VLLMUpdater
from rlmods.envs import ChatEnv, Reward
from rlmods.models.loading import load_model
from rlmods.objectives import GroupAdvantage, GRPOLoss
from rlmods.testing import random_batch, tiny_tokenizer
from rlmods.utils.concurrency import gather, run_blocking

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:.*no bf16 kernels")]
TOKEN_IDS = [1, 2, *range(40, 120)]


def count_lowercase(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


def build_learner(model, precision, learning_rate=1e-2):
    policy = TransformersWrapper(model, tiny_tokenizer(), precision=precision)
    return Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=learning_rate))


def add_adapter(directory, **options):
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    return get_peft_model(load_model(directory), config)


def assert_trains_in_sync(sampler, learner, tolerance):
    """Train on the sampler's completions. Its error must be small, also relative to the change from training."""
    probe = random_batch(groups=1)
    initial_log_probs = learner.log_probs(probe)
    env = ChatEnv(["a", "b"], [Reward(count_lowercase)])
    collector = Collector(env, sampler, prompts_per_step=2, max_new_tokens=6, steps=3)
    collector.update_weights(learner)
    for batch in collector:
        mask = batch["action_mask"]
        assert (learner.log_probs(batch) - batch["sample_log_probs"])[mask].abs().mean() < tolerance
        learner.step(GroupAdvantage()(learner.score(batch)))
        collector.update_weights(learner)
    log_probs = learner.log_probs(probe)
    mask = probe["action_mask"]
    assert (sampler.log_probs(probe) - log_probs)[mask].abs().mean() < tolerance
    assert (initial_log_probs - log_probs)[mask].abs().mean() > 10 * tolerance


@pytest.fixture(scope="module")
def qwen_directory(tmp_path_factory):
    return save_multimodal_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_5", max_position_embeddings=262_144)


@pytest.fixture(scope="module")
def gemma_directory(tmp_path_factory):
    return save_multimodal_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma3")


@pytest.fixture(scope="module")
def gemma_sampler(gemma_directory):
    with VLLMWrapper(gemma_directory, precision="fp32", cache_gb=0.05, lora_rank=4) as sampler:
        yield sampler


def test_qwen3_5_trains_all_weights_with_a_context_that_fits_the_cache(qwen_directory):
    def check_sampler(trainer, metrics):
        if trainer.run.step == 1:
            prompts = [[3 + seed, *range(3, 203)] for seed in range(24)]
            requests = (trainer.sampler.sample(prompt, Sampling(max_new_tokens=2, seed=0)) for prompt in prompts)
            assert len(run_blocking(gather(requests))) == len(prompts)
            context_lengths.append(trainer.sampler.context_length)

    context_lengths = []
    options = {"sampler": "vllm", "precision": "bf16", "cache_gb": 0.02, "optimizer": {"lr": 3e-3}}
    options |= {"reward_fn": count_lowercase, "max_new_tokens": 6, "steps": 6, "callbacks": [check_sampler]}
    with pytest.warns(UserWarning, match="limits the context to .* of the model's 262,144 tokens"):
        metrics = rlmods.train(qwen_directory, ["a", "b"], **options).metrics
    assert 1000 < context_lengths[0] < 262_144
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.1
    assert max(record["mismatch"] for record in metrics) < 0.03


def test_qwen3_5_starts_from_a_saved_adapter_and_trains_it_with_untied_token_rows(qwen_directory):
    token_ids = {"embed_tokens": TOKEN_IDS, "lm_head": TOKEN_IDS[:30]}
    learner = build_learner(add_adapter(qwen_directory, trainable_token_indices=token_ids), "bf16")
    batch = random_batch(groups=1).exclude("old_log_probs")
    learner.step(batch)
    learner.policy.save_pretrained("adapter", merge=False)
    with VLLMWrapper("adapter", precision="bf16", cache_gb=0.02, max_model_len=512) as sampler:
        assert (sampler.log_probs(batch) - learner.log_probs(batch))[batch["action_mask"]].abs().mean() < 0.02
        assert_trains_in_sync(sampler, learner, tolerance=0.02)


def test_gemma3_trains_an_adapter_with_tied_token_rows(gemma_directory, gemma_sampler):
    """The adapter also covers the vision tower, which the engine has not loaded."""
    learner = build_learner(add_adapter(gemma_directory, trainable_token_indices=TOKEN_IDS), "fp32")
    assert_trains_in_sync(gemma_sampler, learner, tolerance=1e-3)
    gemma_sampler.discard()
    VLLMUpdater(gemma_sampler)(learner)


def test_gemma3_trains_the_default_adapter_after_one_with_token_rows(gemma_directory, gemma_sampler):
    policy = TransformersWrapper.from_pretrained(gemma_directory, lora_rank=4)
    assert_trains_in_sync(gemma_sampler, build_learner(policy.model, "fp32"), tolerance=1e-3)


def test_an_unsupported_adapter_fails_the_sync_and_not_the_engine(gemma_directory, gemma_sampler):
    with pytest.raises(InputError, match="rank 16 is greater"):
        VLLMUpdater(gemma_sampler)(build_learner(add_adapter(gemma_directory, r=16), "fp32"))


def test_gemma3_trains_all_weights(gemma_directory, gemma_sampler):
    assert_trains_in_sync(gemma_sampler, build_learner(load_model(gemma_directory), "fp32", 1e-3), tolerance=1e-3)


def test_an_engines_death_shows_its_exception(gemma_directory, gemma_sampler):
    gemma_sampler.pause()
    learner = build_learner(add_adapter(gemma_directory), "fp32")
    for name, content in learner.iter_weight_files("adapter", torch.float32):
        gemma_sampler.receive(name, content)
    gemma_sampler.commit(version=1)
    gemma_sampler.resume()
    shutil.rmtree(gemma_sampler._adapter.directory.name)  # vLLM reads it with the next request.
    with pytest.raises(WorkerLost, match=r"engine has died\. LoRAAdapterNotFoundError"):
        gemma_sampler.log_probs(make_batch([[3]], [[4]]))
    with pytest.raises(WorkerLost, match="LoRAAdapterNotFoundError"):
        gemma_sampler.pause()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LoraConfig(modules_to_save=["norm"]), "modules_to_save"),
        (LoraConfig(use_dora=True), "DoRA"),
        (LoraConfig(bias="all"), "bias"),
        (LoraConfig(target_parameters=["down_proj.weight"]), "target_parameters"),
        (IA3Config(), "IA3Config"),
    ],
    ids=["modules_to_save", "dora", "bias", "target_parameters", "ia3"],
)
def test_an_unsupported_adapter_is_rejected_before_the_engine_starts(gemma_directory, config, cause, monkeypatch):
    monkeypatch.delattr(VLLMWrapper, "_start_engine")
    config.base_model_name_or_path = gemma_directory
    config.save_pretrained("adapter")
    with pytest.raises(InputError, match=f"cannot apply this adapter.*{cause}.*merge_lora"):
        VLLMWrapper("adapter")


def test_qwen3_5_in_fp32_is_rejected_on_a_cpu(qwen_directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="only in bf16"):
        VLLMWrapper(qwen_directory, precision="fp32")
