import math

import pytest
import torch
from torchrl.data import AdaptiveKLController
from torchrl.objectives import IQLLoss
from torchrl.objectives.utils import _clip_value_loss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from rlmods import make_batch
from rlmods.objectives import GAE, GRPOLoss, ILQLLoss, PPOLoss
from rlmods.testing import check_loss, random_batch

EPISODES = [[0, 2], [1], [4], [5], [6, 7]]


def build_multi_turn_batch():
    """Return a batch with episodes of several rows, gaps between actions, per-turn rewards and a NaN reward."""
    batch = random_batch(2, 4)
    batch["episode_id"] = torch.tensor([5, 1, 5, 2, 3, 4, 6, 6])
    batch["reward"] = torch.tensor([1.0, 0.2, 1.0, math.nan, 0.5, -1, 2, 2])
    batch["action_mask"] &= batch["action_mask"].cumsum(1) % 3 != 2
    batch["token_rewards"] = batch["entropy"] * batch["action_mask"]
    return batch


def select_actions(batch, key, rows):
    return batch[key][rows][batch["action_mask"][rows]]


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (1.0, 0.95), (0.9, 0.5)])
def test_gae_matches_torchrl(gamma, lam):
    batch = GAE(gamma=gamma, lam=lam, kl_coef=0.1, whiten=False)(build_multi_turn_batch())
    for rows in EPISODES:
        values = select_actions(batch, "values", rows)
        log_ratio = select_actions(batch, "old_log_probs", rows) - select_actions(batch, "ref_log_probs", rows)
        rewards = select_actions(batch, "token_rewards", rows) - 0.1 * log_ratio
        done = torch.arange(len(values)) == len(values) - 1
        inputs = values, values.roll(-1), rewards + done * batch["reward"][rows[0]], done
        expected = generalized_advantage_estimate(gamma, lam, *(value[None, :, None] for value in inputs))
        for key, expected_values in zip(("advantage", "returns"), expected, strict=True):
            torch.testing.assert_close(select_actions(batch, key, rows), expected_values.flatten())
    assert not batch["advantage"][3].any() and not batch["advantage"][~batch["action_mask"]].any()

    whitened = GAE(gamma=gamma, lam=lam, kl_coef=0.1)(build_multi_turn_batch())
    scored_rows = [0, 1, 2, 4, 5, 6, 7]
    raw = select_actions(batch, "advantage", scored_rows)
    torch.testing.assert_close(select_actions(whitened, "advantage", scored_rows), (raw - raw.mean()) / raw.std())
    assert torch.equal(whitened["returns"], batch["returns"])


def test_returns_skip_tool_output_and_padding():
    batch = make_batch([[1] * 4] * 3, [[]] * 3, reward=[1.0] * 3, values=torch.zeros(3, 4))
    batch["action_mask"] = torch.tensor([[1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]]).bool()
    assert GAE(gamma=0.5, lam=1)(batch)["returns"].tolist() == [[0.5, 0, 1, 0], [0.5, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("target", [0.01, 0.6, 50])
def test_the_adaptive_coefficient_matches_torchrl_and_is_saved(target):
    estimator = GAE(kl_coef=0.2, kl_target=target, kl_horizon=100)
    reference = AdaptiveKLController(init_kl_coef=0.2, target=target, horizon=100)
    for seed in range(3):
        batch = random_batch(seed=seed)
        batch["old_log_probs"] = batch["ref_log_probs"] + 0.1 * batch["entropy"]
        reference.update((-reference.coef * 0.1 * batch["entropy"].sum(1)).tolist())
        estimator(batch)
    restored = GAE(kl_coef=0.2)
    restored.load_state_dict(estimator.state_dict())
    assert restored.kl_coef == pytest.approx(float(reference.coef), rel=1e-5) and restored.kl_coef != 0.2


def test_ppo_is_the_policy_loss_plus_torchrls_value_loss():
    batch = random_batch()
    leaves = [batch[key].requires_grad_() for key in ("log_probs", "values")]
    mask = batch["action_mask"]
    values, old, returns = (batch[key][mask] for key in ("values", "old_values", "returns"))
    errors, _ = _clip_value_loss(old, values, 0.2, returns, (values - returns).square(), "l2")
    results = PPOLoss(value_coef=0.7)(batch), {"loss": GRPOLoss()(batch)["loss"] + 0.7 * errors.mean() / 2}
    torch.testing.assert_close(*([result["loss"], *torch.autograd.grad(result["loss"], leaves)] for result in results))
    assert 0 < results[0]["value_clip_ratio"] < 1


def test_ilql_matches_a_reference_loop_and_torchrl():
    batch = build_multi_turn_batch()
    token_losses = []
    leaves = [batch[key].requires_grad_() for key in ("log_probs", "values", "q_values", "q_log_probs")]
    for rows in EPISODES:
        keys = ["log_probs", "values", "q_values", "target_q", "q_log_probs", "token_rewards"]
        log_probs, v, q, target, cql, rewards = (select_actions(batch, key, rows) for key in keys)
        for t in range(len(v)):
            next_value = batch["reward"][rows[0]] if t == len(v) - 1 else 0.9 * v[t + 1].detach()
            advantage = target[t] - v[t]
            critic_loss = (q[t] - rewards[t] - next_value).square().sum() + IQLLoss.loss_value_diff(advantage, 0.8)
            token_losses.append(critic_loss - 0.3 * cql[t].sum() - 0.5 * (2 * advantage).exp().detach() * log_probs[t])
    loss = ILQLLoss(gamma=0.9, expectile=0.8, cql_coef=0.3, awac_coef=0.5, awac_beta=2)
    losses = loss(batch)["loss"], torch.stack(token_losses).mean()
    torch.testing.assert_close(*([value, *torch.autograd.grad(value, leaves)] for value in losses))


@pytest.mark.parametrize("loss", [PPOLoss(kl_coef=0.1), ILQLLoss(awac_beta=1)])
def test_critic_losses_satisfy_the_loss_contract(loss):
    check_loss(loss, build_multi_turn_batch())
