import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from torchrl.objectives.llm import GRPOLoss as TorchRLLoss
from torchrl.objectives.llm import k3_kl_token_estimate
from trl import GRPOTrainer

from rlmods import InputError, make_batch
from rlmods.objectives import (
    CISPO,
    SAPO,
    ConstantLength,
    GRPOLoss,
    IcePop,
    PPOClip,
    ProbabilityShiftMask,
    SequenceClip,
    SequenceMean,
    TokenLoss,
    TokenMean,
    TruncatedIS,
)
from rlmods.objectives.ratios import k3
from rlmods.testing import check_loss, random_batch

TRL_VLLM_SETTINGS = {"use_vllm": True, "vllm_importance_sampling_correction": True}
# The arguments of GRPOLoss, and TRL's settings for the same loss.
CASES = {
    "grpo": ({}, {}),
    "sequence_mean": ({"reducer": SequenceMean()}, {"loss_type": "grpo"}),
    "dr_grpo": ({"reducer": ConstantLength(20)}, {"loss_type": "dr_grpo", "max_completion_length": 20}),
    "clip_higher": ({"surrogate": PPOClip(0.2, 0.28)}, {"epsilon_high": 0.28}),
    "dual_clip": ({"surrogate": PPOClip(dual=1.3)}, {"delta": 1.3}),
    "gspo": (
        {"surrogate": SequenceClip(0.03, 0.04), "reducer": SequenceMean()},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon_low": 0.03, "epsilon_high": 0.04},
    ),
    "cispo": ({"surrogate": CISPO(high=0.2)}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    "kl": ({"kl_coef": 0.3}, {"beta": 0.3}),
    "plain_k3": ({"kl_coef": 0.3, "kl_estimator": "k3"}, {"beta": 0.3, "use_bias_correction_kl": False}),
    "entropy": ({"entropy_coef": 0.1}, {"_entropy_bonus_enabled": True, "entropy_coef": 0.1}),
    "truncated_is": (
        {"correction": TruncatedIS(1.2)},
        {
            **TRL_VLLM_SETTINGS,
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_min": None,
        },
    ),
    "icepop": ({"correction": IcePop(0.8, 1.2)}, {**TRL_VLLM_SETTINGS, "vllm_importance_sampling_mode": "token_mask"}),
}


def compute_trl_loss(batch, **settings):
    defaults = {
        **dict.fromkeys(["aux_loss_enabled", "use_vllm", "_entropy_bonus_enabled", "use_adaptive_entropy"], False),
        **dict.fromkeys(["top_entropy_quantile", "current_gradient_accumulation_steps", "steps_per_generation"], 1),
        **{"epsilon_low": 0.2, "epsilon_high": 0.2, "beta": 0.0, "delta": None, "off_policy_mask_threshold": None},
        **{"loss_type": "dapo", "importance_sampling_level": "token", "use_bias_correction_kl": True},
        **{"vllm_importance_sampling_clip_min": 0.8, "vllm_importance_sampling_clip_max": 1.2},
    }
    trainer = SimpleNamespace(**defaults | settings, accelerator=Accelerator(cpu=True), model=torch.nn.Module())
    trainer.args = trainer
    trainer._metrics = {"train": defaultdict(list)}
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (batch["log_probs"], batch["entropy"], None)
    mask = batch["action_mask"].long()
    inputs = {
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask),
        "advantages": batch["advantage"].sum(1) / mask.sum(1),
        "old_per_token_logps": batch["old_log_probs"],
        "ref_per_token_logps": batch["ref_log_probs"],
        "sampling_per_token_logps": batch["sample_log_probs"],
        "num_items_in_batch": mask.sum(),
    }
    return GRPOTrainer._compute_loss(trainer, None, inputs)


def compute_value_and_gradients(compute, batch):
    batch = batch.clone()
    inputs = [batch[key].requires_grad_() for key in ("log_probs", "entropy")]
    loss = compute(batch)
    return [loss, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def build_batch_with_losses(*rows, **columns):
    """Return a batch whose tokens have these losses under `build_identity_loss`."""
    batch = make_batch([[1]] * len(rows), [[2] * len(row) for row in rows], **columns)
    values = torch.tensor([float(value) for row in rows for value in row])
    return batch.set("log_probs", torch.zeros(batch["tokens"].shape).masked_scatter(batch["action_mask"], values))


build_identity_loss = partial(TokenLoss, lambda log_probs: log_probs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_trl(case, seed):
    options, trl_settings = CASES[case]
    batch = random_batch(seed=seed)
    actual = compute_value_and_gradients(lambda batch: GRPOLoss(**options)(batch)["loss"], batch)
    torch.testing.assert_close(actual, compute_value_and_gradients(partial(compute_trl_loss, **trl_settings), batch))
    assert 0 < GRPOLoss(**options)(batch)["clip_ratio"] < 1


@pytest.mark.parametrize("seed", range(3))
def test_sapo_matches_trl(seed):
    loss = GRPOLoss(surrogate=SAPO(0.7, 3.0), reducer=SequenceMean())
    settings = {"loss_type": "sapo", "sapo_temperature_pos": 0.7, "sapo_temperature_neg": 3.0}
    batch = random_batch(seed=seed)
    actual = compute_value_and_gradients(lambda batch: loss(batch)["loss"], batch)
    torch.testing.assert_close(actual, compute_value_and_gradients(partial(compute_trl_loss, **settings), batch))
    check_loss(loss)


def test_the_probability_shift_mask_is_relative_to_the_sampler():
    batch = random_batch()
    batch.update({key: batch[key] / 4 for key in ("log_probs", "sample_log_probs")})  # Higher probabilities.
    batch["staleness"] = torch.ones(len(batch))
    mask = batch["action_mask"]
    expected_loss, masked_count, expected_gradient = 0.0, 0, torch.zeros(mask.shape)
    for row_index, position in mask.nonzero().tolist():
        token = batch[row_index].apply(lambda values, index=position: values[index] if values.ndim else values)
        probability, sample_probability = math.exp(token["log_probs"]), math.exp(token["sample_log_probs"])
        if abs(probability - sample_probability) > 0.03:
            masked_count += 1
            continue
        term = -float(token["advantage"]) * probability / sample_probability / int(mask.sum())
        expected_loss += term
        expected_gradient[row_index, position] = term  # The derivative of exp is exp.

    loss = GRPOLoss(surrogate=ProbabilityShiftMask(0.03))
    value, gradient, _ = compute_value_and_gradients(lambda batch: loss(batch)["loss"], batch)
    torch.testing.assert_close([value, gradient], [torch.tensor(expected_loss), expected_gradient])
    assert 0 < masked_count < mask.sum() and loss(batch)["clip_ratio"] == pytest.approx(masked_count / mask.sum())
    assert "old_log_probs" not in [*loss.in_keys, *loss.optional_keys]  # The learner runs no pass for them.
    check_loss(loss)
    with pytest.raises(InputError, match="takes no correction"):
        GRPOLoss(surrogate=ProbabilityShiftMask(), correction=IcePop())


def test_surrogate_and_k3_match_torchrl():
    batch = random_batch()
    log_probs, old, advantage = batch["log_probs"], batch["old_log_probs"], batch["advantage"]
    expected, _ = TorchRLLoss(clip_epsilon=(0.2, 0.28))._compute_policy_objective(log_probs - old, advantage)
    torch.testing.assert_close(PPOClip(0.2, 0.28)(log_probs, old, advantage, batch["action_mask"])[0], expected)
    torch.testing.assert_close(k3(log_probs, old), k3_kl_token_estimate(old, log_probs))


@pytest.mark.parametrize("estimator", ["k3_ratio", "k2"])
def test_the_kl_term_has_the_gradient_of_the_exact_kl(estimator):
    logits = torch.tensor([0.3, -1.0, 1.2], requires_grad=True)
    reference = torch.tensor([0.2, 0.5, 0.3]).log()
    log_probs = logits.log_softmax(0)
    batch = make_batch([[1]] * 3, [[2]] * 3)
    for key, values in {"log_probs": log_probs, "ref_log_probs": reference, "advantage": torch.zeros(3)}.items():
        batch[key] = values[:, None].expand(3, 2)
    batch["sample_log_probs"] = batch["log_probs"].detach()
    loss = GRPOLoss(kl_coef=1, kl_estimator=estimator)
    expectation = sum(log_probs[row].exp().detach() * loss(batch[[row]])["loss"] for row in range(3))
    exact = (log_probs.exp() * (log_probs - reference)).sum()
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (expectation, exact)))


@pytest.mark.parametrize("case", CASES)
def test_contract_and_renaming(case):
    loss = GRPOLoss(**CASES[case][0], drop_truncated=True)
    batch = random_batch()
    batch["staleness"] = torch.ones(len(batch))
    check_loss(loss)
    expected = loss(batch)
    keys = {*loss.in_keys, *loss.optional_keys}
    for key in keys:
        batch.rename_key_(key, f"my_{key}")
    assert (loss.set_keys(**{key: f"my_{key}" for key in keys})(batch) == expected).all()
    assert all(key.startswith("my_") for key in loss.in_keys)


def test_old_log_probs_default_to_sample_log_probs():
    batch = random_batch()
    expected = GRPOLoss()(batch.copy().set("old_log_probs", batch["sample_log_probs"]))["loss"]
    assert GRPOLoss()(batch.exclude("old_log_probs"))["loss"] == expected != GRPOLoss()(batch)["loss"]


def test_truncated_and_unrewarded_rows_are_excluded_from_the_denominator():
    assert (
        build_identity_loss(drop_truncated=True)(build_batch_with_losses([1, 1], [5] * 6, truncated=[False, True]))[
            "loss"
        ]
        == 1
    )
    for reducer in TokenMean(), SequenceMean(), ConstantLength(2):
        assert (
            build_identity_loss(reducer=reducer)(build_batch_with_losses([1, 1], [5] * 6, reward=[0, math.nan]))["loss"]
            == 1
        )


def test_micro_batches_share_one_denominator():
    batch = build_batch_with_losses([4], [0, 0, 0])
    loss = build_identity_loss()
    assert sum(loss(batch[[row]], loss.counts(batch))["loss"] for row in range(2)) == 1


@pytest.mark.parametrize("case", CASES)
def test_an_empty_mask_warns_and_gives_zeros(case):
    batch = random_batch()
    batch["action_mask"].zero_()
    with pytest.warns(UserWarning, match="No token is left"):
        results = compute_value_and_gradients(lambda batch: GRPOLoss(**CASES[case][0])(batch)["loss"], batch)
        metrics = GRPOLoss(**CASES[case][0])(batch)
    assert not any(result.any() for result in [*results, *metrics.values()])


@pytest.mark.parametrize("case", CASES)
def test_nan_outside_the_mask_and_huge_ratios_stay_finite(case):
    batch = random_batch()
    batch["ref_log_probs"] = batch["log_probs"] + 100
    batch["old_log_probs"][::2] -= 100
    for key in "log_probs", "old_log_probs", "ref_log_probs", "sample_log_probs", "advantage", "entropy":
        batch[key] = batch[key].where(batch["action_mask"], math.nan)
    results = compute_value_and_gradients(lambda batch: GRPOLoss(**CASES[case][0])(batch)["loss"], batch)
    assert all(result.isfinite().all() for result in results)


def test_bfloat16_inputs_are_summed_in_float32():
    batch = build_batch_with_losses([-1] * 1001)
    assert (
        build_identity_loss(reducer=ConstantLength(1))(batch.set("log_probs", batch["log_probs"].bfloat16()))["loss"]
        == -1001
    )


def test_losses_add_up_and_each_term_is_logged():
    def weighted_nll(log_probs, reward):
        return -log_probs * reward

    batch = random_batch()
    first = GRPOLoss()
    second = TokenLoss(weighted_nll, ["log_probs", "reward"])
    total = sum([first, 0.1 * second]) - second * 0.5
    output = total(batch)
    terms = [first(batch)["loss"], second(batch)["loss"]]
    assert set(output.keys()) == {"loss", "loss/policy", "loss/weighted_nll", "loss/weighted_nll_3", "clip_ratio"}
    torch.testing.assert_close([output["loss"], output["loss/weighted_nll"]], [terms[0] - 0.4 * terms[1], terms[1]])
    check_loss(total)
    assert total.set_keys(log_probs="custom")(batch.rename_key_("log_probs", "custom"))["loss"] == output["loss"]


def test_errors_name_the_cause():
    with pytest.raises(InputError, match=r"'advantage'.*GroupAdvantage"):
        GRPOLoss()(random_batch().exclude("advantage"))
    with pytest.raises(InputError, match=r"'ref_log_probs'.*learner\.score"):
        GRPOLoss(kl_coef=0.1)(random_batch().exclude("ref_log_probs"))
    with pytest.raises(InputError, match="Did you mean 'advantage'"):
        GRPOLoss().set_keys(advantages="x")
    with pytest.raises(InputError, match="one value per token"):
        TokenLoss(torch.sum)(random_batch())
    with pytest.raises(TypeError, match="clip_eps"):
        GRPOLoss(clip_eps=0.1)


def test_token_loss_matches_keys_by_name_or_by_position():
    keys = ["log_probs", "advantage"]
    batch = random_batch()
    by_name = TokenLoss(lambda advantage, log_probs: log_probs * advantage.exp(), keys)
    assert by_name(batch)["loss"] == TokenLoss(lambda a, b: a * b.exp(), keys)(batch)["loss"]
