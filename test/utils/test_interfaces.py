import pytest
import torch

import rlmods
from rlmods import Sampler
from rlmods.envs import ChatEnv, Reward
from rlmods.objectives import GroupAdvantage, GRPOLoss, Loss
from rlmods.testing import tiny_policy


class CountingAdvantage:
    def __init__(self):
        self.metrics = {"call_count": 0}

    def __call__(self, batch):
        self.metrics["call_count"] += 1
        return GroupAdvantage()(batch)

    def state_dict(self):
        return dict(self.metrics)

    def load_state_dict(self, state):
        self.metrics = dict(state)


class DelegatingAdvantage:
    def __init__(self):
        self._advantage = CountingAdvantage()

    def __call__(self, batch):
        return self._advantage(batch)

    def __getattr__(self, name):
        return getattr(self._advantage, name)


def test_a_delegating_component_is_checkpointed_and_reports_metrics(model_dir):
    def train(**options):
        return rlmods.train(
            model_dir,
            ["a"],
            reward_fn=lambda completions: list(range(len(completions))),
            advantage=DelegatingAdvantage(),
            max_new_tokens=2,
            output_dir="run",
            **options,
        )

    train(steps=2)
    assert [record["call_count"] for record in train(steps=3, resume=True).metrics][-1] == 3


@pytest.mark.parametrize(
    ("base", "old_name", "new_name"),
    [
        (Sampler, "take_turn", "sample_turn"),
        (ChatEnv, "play", "run_group"),
        (Reward, "call", "call_function"),
        (Loss, "active_rows", "get_active_rows"),
        (GRPOLoss, "mask", "_get_mask"),
    ],
)
def test_an_override_under_an_old_name_raises(base, old_name, new_name):
    assert hasattr(base, new_name)
    with pytest.raises(TypeError, match=f"Custom.{old_name} would not be used. Rename it to {new_name}"):
        type("Custom", (base,), {old_name: lambda self: None})


def test_a_head_with_an_old_method_name_raises():
    class Head(torch.nn.Module):
        def guide(self, hidden, logits):
            return logits

    with pytest.raises(TypeError, match="Rename it to process_logits"):
        tiny_policy().add_head("custom", Head())
