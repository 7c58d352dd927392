from copy import deepcopy
from functools import partial

import pytest
import torch

from rlmods import InputError, Learner
from rlmods.collectors import Collector, ReplayBuffer, has_signal
from rlmods.envs import ChatEnv, InOrder, PromptOrder, Reward, RewardError
from rlmods.objectives import GroupAdvantage, GRPOLoss
from rlmods.testing import ScriptedSampler, tiny_policy

PROMPTS = list("abcde")


def collect_prompt_ids(collector):
    return [batch["prompt_id"][:: collector.group_size].tolist() for batch in collector]


def build_scripted_collector(env=None, **options):
    return Collector(env or ChatEnv(PROMPTS), ScriptedSampler(["0", "1"]), prompts_per_step=2, group_size=2, **options)


def test_an_epoch_uses_each_prompt_once_and_exhausts_the_collector():
    collector = build_scripted_collector()
    steps = collect_prompt_ids(collector)
    assert list(map(len, steps)) == [2, 2, 1]
    assert sorted(row for step in steps for row in step) == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="epochs="):
        collect_prompt_ids(collector)


def test_steps_run_over_epochs_in_a_seeded_order():
    rows = [row for step in collect_prompt_ids(build_scripted_collector(steps=5)) for row in step]
    assert sorted(rows[:5]) == sorted(rows[5:]) == [0, 1, 2, 3, 4]
    assert rows[:5] != rows[5:]
    assert (
        collect_prompt_ids(build_scripted_collector(epochs=2))
        == collect_prompt_ids(build_scripted_collector(steps=5))
        != collect_prompt_ids(build_scripted_collector(steps=5, seed=1))
    )


def test_equal_prompts_make_distinct_groups_with_distinct_samples():
    def collect_batch(seed):
        options = {"prompts_per_step": 2, "group_size": 2, "max_new_tokens": 32, "steps": 1, "seed": seed}
        return next(iter(Collector(ChatEnv(["same"]), tiny_policy(), **options)))

    batch = collect_batch(0)
    assert batch["group_id"].tolist() == [0, 0, 1, 1]
    assert len({history.completion for history in batch["history"]}) == 4
    assert collect_batch(0)["history"] == batch["history"] != collect_batch(1)["history"]


def test_a_curriculum_sees_each_scored_batch():
    class Curriculum(PromptOrder):
        level = 0

        def draw(self, count, size, rng):
            return [self.level] * count

        def observe(self, batch):
            self.level += int(batch["reward"].max())

    env = ChatEnv(PROMPTS, [Reward(lambda completions: list(map(int, completions)))], order=Curriculum())
    assert collect_prompt_ids(build_scripted_collector(env, steps=3)) == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(InputError, match=r"Curriculum\.draw must return 2 row indices below 5"):
        collect_prompt_ids(build_scripted_collector(env, steps=3))


def build_env_with_signal(*prompts_with_signal):
    def reward(prompts, completions):
        return [int(text) if prompts[0] in prompts_with_signal else 1 for text in completions]

    return ChatEnv(PROMPTS, [Reward(reward)], order=InOrder())


def test_dynamic_sampling_refills_and_reports_all_that_was_sampled():
    collector = build_scripted_collector(build_env_with_signal("b", "e"), keep=has_signal, steps=1)
    (batch,) = collector
    assert batch["prompt_id"].tolist() == [1, 1, 4, 4]
    assert not batch["dropped"].any()
    assert collector.metrics["groups/sampled"] == 6
    assert collector.metrics["reward/mean"] == pytest.approx(10 / 12)


def test_dynamic_sampling_is_bounded():
    collector = build_scripted_collector(build_env_with_signal(), keep=has_signal, max_refills=3, steps=1)
    with pytest.warns(UserWarning, match="No group passed"):
        (batch,) = collector
    assert len(batch)
    assert batch["dropped"].all()
    assert not batch["action_mask"].any()
    assert (collector.metrics["groups/sampled"], collector.metrics["groups/kept"]) == (8, 0)


@pytest.mark.filterwarnings("ignore:No (group passed|token is left)")
def test_dropped_groups_are_not_trained_on_in_a_custom_loop():
    policy = tiny_policy()
    initial_weights = deepcopy(policy.state_dict())
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.SGD, lr=1.0))
    env = ChatEnv(PROMPTS, [Reward(lambda completions: list(range(len(completions))))])
    collector = Collector(env, policy, group_size=2, max_new_tokens=2, steps=1, keep=lambda _: False, max_refills=0)
    buffer = ReplayBuffer()
    with pytest.warns(UserWarning, match="No group passed"):
        (batch,) = collector
    buffer.extend(GroupAdvantage()(learner.score(batch)))
    assert [learner.step(minibatch)["grad_norm"] for minibatch in buffer.drain()] == [0]
    torch.testing.assert_close(policy.state_dict(), initial_weights, atol=0, rtol=0)


def test_a_failed_step_loses_no_prompt():
    calls = iter(range(99))
    env = ChatEnv(PROMPTS, [Reward(lambda prompts: [1 / (next(calls) - 2)] * 2)])
    collector = build_scripted_collector(env)
    seen = []
    with pytest.raises(RewardError):
        seen.extend(batch["prompt_id"][::2].tolist() for batch in collector)
    assert seen + collect_prompt_ids(collector) == collect_prompt_ids(build_scripted_collector())
