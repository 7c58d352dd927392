"""Hybrid models on the prefix tree, against their own forward pass on padded rows."""

import logging
import pickle
import sys
from functools import cache, partial

import pytest
import torch
from hybrid_models import HYBRID_FAMILIES, build_hybrid_model, build_hybrid_policy
from hypothesis import given, settings

from rlmods import Learner, TransformersWrapper, make_batch
from rlmods.kernels import tree_recurrence
from rlmods.models import attention, backend, experts
from rlmods.objectives import GRPOLoss
from rlmods.testing import random_batch, tiny_model
from rlmods.testing.strategies import batches

get_cached_policy = cache(build_hybrid_policy)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", HYBRID_FAMILIES)
@settings(max_examples=10)
@given(batch=batches())
def test_random_trees_give_the_models_log_probs_and_gradients(family, lora, batch, assert_scores_match_model):
    policy = get_cached_policy(family, lora)
    assert policy.path == "tree"
    assert_scores_match_model(policy, batch)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", [*HYBRID_FAMILIES, "mamba2"])
def test_rows_of_several_chunks_with_gradient_checkpointing(family, lora, monkeypatch, assert_scores_match_model):
    policy = get_cached_policy(family, lora)
    assert policy.path == "tree"
    monkeypatch.setattr(policy, "gradient_checkpointing", True)
    assert_scores_match_model(policy, random_batch(2, 2, max_length=100))


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_a_prefix_of_several_micro_batches_runs_once_and_gets_their_gradients(family):
    prompts = [[*range(3, 93), *[first] * 70] for first in (100, 101) for _ in range(2)]
    batch = make_batch(prompts, [[row + 3, 5, 6] * (row + 2) for row in range(4)])
    batch["sample_log_probs"] = -5.5 * batch["action_mask"]
    batch["advantage"] = torch.arange(1.0, 5.0)[:, None] * batch["action_mask"]
    weights = []
    token_counts = []
    for share_prefixes, budget in (True, 165), (False, None):
        policy = build_hybrid_policy(family, share_prefixes=share_prefixes)
        Learner(policy, GRPOLoss(), partial(torch.optim.SGD, lr=0.1), micro_batch_tokens=budget).step(batch.copy())
        weights.append(policy.state_dict())
        token_counts.append(policy.backend.trained_token_count)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert token_counts[0] < 90 + 2 * 70 + 50 and token_counts[1] > 4 * 160


@pytest.mark.filterwarnings("ignore:This CPU has no bf16")
@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_bf16_sampling_and_scoring_are_close_to_float32(family, compute_reference_log_probs):
    policy = build_hybrid_policy(family, lora=True, precision="bf16")
    batch = policy(policy.generate("Hello", samples=2, max_new_tokens=6, seed=0))
    batch["log_probs"].sum().backward()
    expected = compute_reference_log_probs(get_cached_policy(family, True).model, batch)
    assert policy.path == "tree"
    for key in "log_probs", "sample_log_probs":
        assert (batch[key] - expected)[batch["action_mask"]].abs().median() < 0.03


def test_the_model_is_unpatched_between_passes():
    policy = get_cached_policy("qwen3_next", False)
    module_globals = vars(sys.modules[type(policy.model).__module__])
    expected = dict(module_globals)
    policy(random_batch())["log_probs"].sum().backward()
    policy.zero_grad()
    assert module_globals == expected and pickle.dumps(policy.model)


def ignore_parents(branches, *arguments):
    return tree_recurrence.TreeRecurrence([branch._replace(parent=-1) for branch in branches], *arguments)


def ignore_chunks(**_):
    return attention.ACTIVE_ATTENTION.get()


def ignore_positions(module, *args, **kwargs):
    return type(module).forward(module, *args, **kwargs)


@pytest.mark.parametrize("fault", ["parents", "chunks", "positions"])
def test_the_probe_rejects_a_wrong_kernel(fault, monkeypatch):
    """The default chunk size and `floor_scale` of Llama 4 are far longer than the probe's rows."""
    if fault == "parents":
        monkeypatch.setattr("rlmods.models.runner.TreeRecurrence", ignore_parents)
        model = build_hybrid_model("qwen3_5_text")
    else:
        model = build_hybrid_model("llama4_text", attention_chunk_size=8192, floor_scale=8192)
        assert TransformersWrapper(model).path == "tree" and model.config.attention_chunk_size == 8192
    if fault == "chunks":
        monkeypatch.setitem(attention.AttentionMaskInterface._global_mapping, attention.ATTENTION_NAME, ignore_chunks)
    elif fault == "positions":
        monkeypatch.setattr("rlmods.models.patches.forward_pass.run_at_positions", ignore_positions)
    assert "interact outside" in TransformersWrapper(model).describe_kernels()["plain_reason"]


def test_wrong_experts_fall_back_to_the_models_own(monkeypatch):
    assert all(get_cached_policy(family, False).backend.layers.has_experts for family in ("gpt_oss", "llama4_text"))
    monkeypatch.setattr(experts, "_run_experts", lambda _, __, hidden_states, *___: hidden_states)
    policy = build_hybrid_policy("gpt_oss")
    assert policy.path == "tree" and not policy.backend.layers.has_experts


def test_a_model_on_the_plain_path_says_why_once(caplog):
    backend._log_plain_path.cache_clear()
    with caplog.at_level(logging.WARNING, "rlmods"):
        TransformersWrapper(tiny_model(), share_prefixes=False)
        # With small weights, Mamba-1's scan changes the probe's logits by less than its tolerance.
        policies = [TransformersWrapper(tiny_model("mamba", initializer_range=0.001)) for _ in range(2)]
    (message,) = [record.message for record in caplog.records if record.name.startswith("rlmods")]
    assert message.startswith("MambaForCausalLM runs on padded batches") and "Mamba-2" in message
    assert [policy.path for policy in policies] == ["plain"] * 2
