from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from trl.trainer import async_grpo_trainer

import rlmods
from rlmods import InputError, make_batch
from rlmods.objectives import GRPOLoss, IcePop, ScoreCentering
from rlmods.testing import tiny_model, tiny_tokenizer


def create_batch(logits, sample_logits, tokens, advantage, top_count):
    """Return one row per position, with a one-token prompt and a one-token completion."""
    log_probs, sample_log_probs = logits.log_softmax(1), sample_logits.log_softmax(1)
    sample_top = sample_log_probs.topk(top_count)
    columns = {
        "log_probs": log_probs.gather(1, tokens[:, None])[:, 0],
        "sample_log_probs": sample_log_probs.gather(1, tokens[:, None])[:, 0],
        "top_log_probs": log_probs.gather(1, sample_top.indices),
        "sample_top_log_probs": sample_top.values,
        "advantage": advantage,
    }
    columns = {key: torch.stack([torch.zeros_like(values), values], 1) for key, values in columns.items()}
    return make_batch([[0]] * len(tokens), tokens[:, None].tolist(), **columns)


def compute_trl_loss(batch, monkeypatch):
    """Run `AsyncGRPOTrainer.compute_loss` on a model that returns the batch's log-probs."""
    actions = batch.select("log_probs", "sample_log_probs", "top_log_probs", "sample_top_log_probs", "advantage")
    actions = {key: values[:, 1] for key, values in actions.items()}
    zeros = torch.zeros(1, len(batch), dtype=torch.int64)
    inputs = defaultdict(lambda: torch.ones(1))  # For metrics.
    inputs |= dict.fromkeys(
        ["input_ids", "position_ids", "shift_labels", "segment_id", "sampling_mask_counts", "sampler_ids"], zeros
    )
    inputs.update(attention_mask=zeros + 1, token_index=torch.arange(len(batch))[None])
    inputs["old_log_probs"] = actions["sample_log_probs"][None]
    inputs["sampler_log_probs"] = actions["sample_top_log_probs"][None]
    inputs["advantages"] = actions["advantage"][None]
    outputs = SimpleNamespace(
        log_probs=actions["log_probs"], entropy=zeros.float(), score_log_probs=actions["top_log_probs"][None]
    )
    trainer = MagicMock(aux_loss_enabled=False, epsilon_low=0.2, epsilon_high=0.2)
    trainer.args.vllm_importance_sampling_clip_min = 0.5
    trainer.args.vllm_importance_sampling_clip_max = 5.0
    trainer.accelerator = SimpleNamespace(
        num_processes=1, reduce=lambda values, reduction: values, gather=torch.atleast_1d
    )
    monkeypatch.setattr(async_grpo_trainer, "unpad_tree", lambda inputs: {})
    token_count = torch.tensor(float(len(batch)))
    return async_grpo_trainer.AsyncGRPOTrainer.compute_loss(trainer, lambda **_: outputs, inputs, False, token_count)


def test_values_and_gradients_match_trl(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(200, 12, generator=generator)).requires_grad_()
    sample_logits = logits.detach() + torch.randn(200, 12, generator=generator)
    sample_logits[:50, 2:] = -torch.inf  # Fewer candidates than top tokens.
    tokens = sample_logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    batch = create_batch(logits, sample_logits, tokens, torch.randn(200, generator=generator), top_count=4)
    expected = compute_trl_loss(batch, monkeypatch)
    result = GRPOLoss(surrogate=ScoreCentering())(batch.set("old_log_probs", batch["log_probs"].detach()))
    assert 0.1 < result["clip_ratio"] < 0.9
    torch.testing.assert_close(result["loss"], expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (result["loss"], expected))
    )


def test_a_constant_advantage_has_no_expected_gradient():
    logits = torch.tensor([1.0, 0.0, -3.0, 2.0], requires_grad=True)
    sample_logits = torch.tensor([1.0, 0.5, 0.0, -2.0])
    batch = create_batch(logits.expand(4, 4), sample_logits.expand(4, 4), torch.arange(4), sample_logits.softmax(0), 4)
    centered, clipped = (
        torch.autograd.grad(loss(batch)["loss"], logits, retain_graph=True)[0].abs().max()
        for loss in (GRPOLoss(surrogate=ScoreCentering()), GRPOLoss())
    )
    assert centered < 1e-7 and clipped > 1e-3


def test_a_correction_is_rejected():
    with pytest.raises(InputError, match="takes no correction"):
        GRPOLoss(surrogate=ScoreCentering(), correction=IcePop())


def test_a_tiny_model_learns_from_stale_samples_under_top_p():
    def count_lowercase(completions):
        return [sum(map(str.islower, filter(str.isascii, text))) / 4 for text in completions]

    options = {"max_new_tokens": 4, "steps": 20, "top_p": 0.95, "max_staleness": 1, "optimizer": {"lr": 1e-2}}
    options |= {"algorithm": {"score_centering": True}, "tokenizer": tiny_tokenizer(), "prompts_per_step": 2}
    trainer = rlmods.train(tiny_model(), ["a", "b"], reward_fn=count_lowercase, group_size=16, **options)
    assert isinstance(trainer.learner.loss.surrogate, ScoreCentering)
    assert trainer.metrics[-1]["reward/mean"] > trainer.metrics[0]["reward/mean"] + 0.4
