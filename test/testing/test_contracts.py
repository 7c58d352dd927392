"""Each contract check must fail on a component that violates the contract."""

import pytest
import torch

from rlmods.envs import Transform
from rlmods.objectives import Loss
from rlmods.testing import check_loss, check_sampler, check_transform, tiny_policy


class MeanOfMeans(Loss):
    def compute(self, batch, totals):
        return {"loss": batch["log_probs"][batch["action_mask"]].mean()}


class ReadsPadding(Loss):
    def compute(self, batch, totals):
        return {"loss": batch["log_probs"].sum() / totals["rows"]}


class UnsavedCounter(Transform):
    count = 0

    def on_end(self, episode):
        self.count += 1
        episode["reward"] = self.count


class UnwrittenOutKey(Transform):
    out_keys = ("difficulty",)


@pytest.mark.parametrize(("loss", "message"), [(MeanOfMeans, "how the batch is split"), (ReadsPadding, "outside")])
def test_check_loss_rejects_an_invalid_loss(loss, message):
    with pytest.raises(AssertionError, match=message):
        check_loss(loss(["log_probs"]))


@pytest.mark.parametrize(("transform", "message"), [(UnsavedCounter, "state_dict"), (UnwrittenOutKey, "difficulty")])
def test_check_transform_rejects_an_invalid_transform(transform, message):
    with pytest.raises(AssertionError, match=message):
        check_transform(transform())


def test_check_sampler_rejects_mismatched_log_probs():
    with pytest.raises(AssertionError, match="Log-probs"):
        check_sampler(tiny_policy(), scorer=tiny_policy(seed=1))


def test_tiny_models_do_not_change_the_global_random_state():
    initial_state = torch.get_rng_state()
    tiny_policy()
    assert torch.equal(torch.get_rng_state(), initial_state)
