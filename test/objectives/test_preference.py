import math
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives.llm import reward_model_loss
from trl import DPOTrainer, RewardTrainer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from rlmods import InputError, make_batch
from rlmods.objectives import BestWorstPairs, DPOLoss, ORPOLoss, RewardModelLoss, SFTLoss, SimPOLoss
from rlmods.testing import check_loss, random_batch

NAN = math.nan


def build_pair_batch(count=4):
    """Return the row indices in TRL's order (all chosen, then all rejected), and the batch."""
    batch = random_batch(count, 2)
    chosen_offsets = batch["reward"].view(-1, 2).argmax(1)
    return torch.cat([2 * torch.arange(count) + chosen_offsets, 2 * torch.arange(count) + 1 - chosen_offsets]), batch


def assert_same_value_and_gradient(actual, expected, leaf):
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, leaf)] for loss in (actual, expected)))


def build_trl_trainer(**settings):
    trainer = SimpleNamespace(accelerator=Accelerator(cpu=True), model=torch.nn.Module(), **settings)
    vars(trainer).update({"_metrics": {"train": defaultdict(list)}, "_total_train_tokens": 0, "_tp_size": 1})
    trainer.args = trainer
    return trainer


@pytest.mark.parametrize(
    ("options", "trl_loss_type", "count"),
    [({}, "sigmoid", 4), ({"loss_type": "ipo"}, "ipo", 4), ({"label_smoothing": 0.2}, "aot", 1)],
)
def test_dpo_matches_trl(options, trl_loss_type, count):
    order, batch = build_pair_batch(count)
    log_probs = batch["log_probs"].requires_grad_()
    mask = batch["action_mask"][order].long()
    outputs = MagicMock(log_probs=(log_probs[order] * mask)[:, 1:], is_top1=mask[:, 1:].bool())
    outputs.entropy = outputs.mean_logits = outputs.log_sum_sq_probs = mask[:, 1:].float()
    trainer = build_trl_trainer(
        beta=0.3, loss_types=[trl_loss_type], loss_weights=[1.0], f_divergence_type="reverse_kl"
    )
    vars(trainer).update(dict.fromkeys(["aux_loss_enabled", "use_weighting"], False))
    vars(trainer).update({"precompute_ref_logps": True, "ld_alpha": None, "label_smoothing": 0.2})
    chosen, rejected = batch["ref_log_probs"].sum(1)[order].chunk(2)
    inputs = dict.fromkeys(["input_ids", "attention_mask", "completion_mask"], mask)
    inputs |= {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    expected = DPOTrainer._compute_loss(trainer, lambda **_: outputs, inputs, False)
    assert_same_value_and_gradient(DPOLoss(beta=0.3, **options)(batch)["loss"], expected, log_probs)


@pytest.mark.parametrize(("margin", "centre_coef"), [(0, None), (0.5, 0.1)])
def test_bradley_terry_matches_trl_and_torchrl(margin, centre_coef):
    order, batch = build_pair_batch()
    scores = batch["scores"].requires_grad_()

    def get_final_scores():
        return scores[order, batch["attention_mask"].sum(1)[order] - 1]

    inputs = {"attention_mask": batch["attention_mask"], "margin": margin}
    trainer = build_trl_trainer(center_rewards_coefficient=centre_coef)
    expected = RewardTrainer.compute_loss(
        trainer, lambda **_: SimpleNamespace(logits=get_final_scores()[:, None]), inputs
    )
    loss = RewardModelLoss(margin=margin, centre_coef=centre_coef or 0)
    assert_same_value_and_gradient(loss(batch)["loss"], expected, scores)
    assert_same_value_and_gradient(
        RewardModelLoss()(batch)["loss"], reward_model_loss(*get_final_scores().chunk(2), "mean"), scores
    )


def compute_mean_log_probs(order, batch):
    """Return the mean log-probs of the chosen and of the rejected rows."""
    mask = batch["action_mask"]
    return ((batch["log_probs"] * mask).sum(1) / mask.sum(1))[order].chunk(2)


def test_orpo_matches_trl():
    order, batch = build_pair_batch()
    log_probs = batch["log_probs"].requires_grad_()
    odds_terms, *_ = ORPOTrainer.odds_ratio_loss(build_trl_trainer(beta=0.3), *compute_mean_log_probs(order, batch))
    chosen_rows = order.chunk(2)[0]
    nll = -log_probs[chosen_rows][batch["action_mask"][chosen_rows]].mean()  # TRL's also covers the prompt.
    assert_same_value_and_gradient(ORPOLoss(beta=0.3)(batch)["loss"], nll - odds_terms.mean(), log_probs)


@pytest.mark.parametrize("log_probs", [[0.0, -1.0], [-1.0, 0.0], [0.0, 0.0], [-1e-7, -200.0]])
def test_orpo_is_finite_for_probabilities_that_round_to_0_or_1(log_probs):
    batch = make_batch([[1]] * 2, [[2], [3]], reward=[1.0, 0], group_id=[0, 0])
    batch["log_probs"] = torch.tensor([[0, value] for value in log_probs], requires_grad=True)
    loss = ORPOLoss()(batch)["loss"]
    assert loss.isfinite() and torch.autograd.grad(loss, batch["log_probs"])[0].abs().max() < 2


@pytest.mark.parametrize("label_smoothing", [0, 0.2])
def test_simpo_matches_trl(label_smoothing):
    order, batch = build_pair_batch()
    log_probs = batch["log_probs"].requires_grad_()
    trainer = build_trl_trainer(beta=2.5, simpo_gamma=0.8, label_smoothing=label_smoothing, loss_type="simpo", alpha=0)
    losses, *_ = CPOTrainer.cpo_loss(trainer, *compute_mean_log_probs(order, batch))
    actual = SimPOLoss(beta=2.5, margin=0.8, label_smoothing=label_smoothing)(batch)["loss"]
    assert_same_value_and_gradient(actual, losses.mean(), log_probs)


@pytest.mark.parametrize(
    "loss",
    [
        DPOLoss(),
        DPOLoss(loss_type="ipo"),
        RewardModelLoss(centre_coef=0.1),
        DPOLoss() + 0.1 * SFTLoss(),
        ORPOLoss(),
        SimPOLoss(),
    ],
)
def test_pair_losses_satisfy_the_contract_with_ties_and_missing_rewards(loss):
    batch = random_batch(6, 2)
    batch["reward"][:4] = torch.tensor([1, 1, NAN, 0])
    check_loss(loss, batch[torch.randperm(12, generator=torch.Generator().manual_seed(0))])


def test_ties_and_missing_rewards_are_excluded_from_the_mean():
    batch = random_batch(4, 2)
    batch["reward"][:4] = torch.tensor([1, 1, NAN, 0])
    torch.testing.assert_close(DPOLoss()(batch).to_dict(), DPOLoss()(batch[4:]).to_dict())


def test_log_ratios_are_summed_over_the_rows_of_an_episode():
    batch = make_batch([[1]] * 3, [[2]] * 3, group_id=[0] * 3, episode_id=[0, 1, 0], reward=[1.0, 0, 1])
    batch["log_probs"], batch["ref_log_probs"] = torch.tensor([[0, -1.0], [0, -4], [0, -2]]), torch.zeros(3, 2)
    assert DPOLoss(beta=1)(batch)["loss"] == pytest.approx(math.log1p(math.exp(-1)))


def test_groups_larger_than_two_raise():
    with pytest.raises(InputError, match=r"group 0 has 4\. BestWorstPairs"):
        DPOLoss()(random_batch())


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([NAN, -1.0, 0.0, 2.0])), min_size=1, max_size=16))
def test_best_worst_pairs(rows):
    groups, rewards = zip(*rows, strict=True)
    selector = BestWorstPairs()
    kept = selector(make_batch([[1]] * len(rows), [[2]] * len(rows), group_id=groups, reward=rewards))
    valid_rewards = {
        group: {reward for row_group, reward in rows if row_group == group and reward == reward} for group in groups
    }
    expected = [
        (group, extremum(values))
        for group, values in valid_rewards.items()
        if len(values) > 1
        for extremum in (min, max)
    ]
    assert sorted((int(row["group_id"]), float(row["reward"])) for row in kept.unbind(0)) == sorted(expected)
    assert selector.metrics == {
        "pairs/kept": len(expected) // 2,
        "pairs/dropped": len(valid_rewards) - len(expected) // 2,
    }
