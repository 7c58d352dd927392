import asyncio
import threading
import time
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmods
from rlmods import Learner
from rlmods.collectors import AsyncCollector, has_signal
from rlmods.envs import ChatEnv, Dialogue, InOrder, Reward, RewardError
from rlmods.objectives import GRPOLoss, TruncatedIS
from rlmods.testing import ScriptedSampler, random_batch, tiny_policy


@dataclass
class FakeLearner:
    version: int
    policy: None = None


def build_delayed_collector(delays, **options):
    """Return a collector whose prompt `i` sleeps for `delays[i]` seconds between its two turns."""

    async def run_dialogue(episode):
        yield
        await asyncio.sleep(episode["info"]["delay"])
        yield "Again."

    env = ChatEnv([{"prompt": "Go", "delay": delay} for delay in delays], [Dialogue(run_dialogue)], order=InOrder())
    return AsyncCollector(env, ScriptedSampler("Yes"), **{"prompts_per_step": 2, "group_size": 2} | options)


def get_prompt_ids(batch):
    return batch["prompt_id"].unique().tolist()


def get_collector_threads():
    return [thread for thread in threading.enumerate() if thread.name == "rlmods-collector"]


def count_lowercase(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 0, 0, 0.01, 0.05]), min_size=1, max_size=14), st.integers(0, 3), st.integers(1, 3))
def test_staleness_is_bounded_and_each_prompt_is_used_once(delays, staleness, size):
    collector = build_delayed_collector(delays, max_staleness=staleness, prompts_per_step=size)
    prompt_ids = []
    for step, batch in enumerate(collector):
        assert batch["policy_version"][batch["action_mask"]].min() >= step - staleness
        assert len(batch) == 2 * min(size, len(delays) - len(prompt_ids))
        assert batch["staleness"].max() <= staleness
        prompt_ids += get_prompt_ids(batch)
        collector.update_weights(FakeLearner(version=step + 1))
    assert sorted(prompt_ids) == list(range(len(delays)))
    assert not get_collector_threads()


def test_fast_groups_are_yielded_before_a_slow_one_within_max_staleness():
    collector = build_delayed_collector([0.7, *[0] * 7], max_staleness=2)
    assert list(map(get_prompt_ids, collector)) == [[1, 2], [3, 4], [0, 5], [6, 7]]


def test_episodes_run_while_the_consumer_is_busy():
    ended = threading.Semaphore(0)

    async def score_slowly(prompts):
        await asyncio.sleep(0.3 * (prompts[0] != "a"))
        ended.release()
        return [0] * len(prompts)

    env = ChatEnv(list("abc"), [Reward(score_slowly)])
    for _ in AsyncCollector(env, ScriptedSampler("Yes"), prompts_per_step=1):
        assert all(ended.acquire(timeout=5) for _ in range(3))
        break
    assert not get_collector_threads()


def test_an_error_reaches_the_consumer_while_others_hang():
    calls = []

    async def fail_on_third_call(completions):
        calls.append(None)
        await asyncio.sleep(60 * (len(calls) != 3))
        raise KeyError("third")

    started = time.monotonic()
    with pytest.raises(RewardError, match="third"):
        list(
            AsyncCollector(
                ChatEnv(list("abcdef"), [Reward(fail_on_third_call)]), ScriptedSampler("Yes"), prompts_per_step=2
            )
        )
    assert time.monotonic() - started < 5
    assert not get_collector_threads()


def test_a_checkpoint_keeps_the_prompts_in_flight():
    with build_delayed_collector([60, 0, 0, 60, 0, 0, 0, 0, 0]) as first:
        batches = iter(first)
        prompt_ids = get_prompt_ids(next(batches))
        state = first.state_dict()
    assert not get_collector_threads()
    second = build_delayed_collector([60, 0, 0, 60, 0, 0, 0, 0, 0])
    second.load_state_dict(state)
    for row in second.env.rows:
        row["delay"] = 0
    assert sorted(prompt_ids + [prompt for batch in second for prompt in get_prompt_ids(batch)]) == list(range(9))


@pytest.mark.filterwarnings("ignore:No group passed")
def test_dynamic_sampling_refills_within_its_bound():
    def reward(prompts):
        return [index * (prompt == "good") for index, prompt in enumerate(prompts)]

    def collect_first_batch(rows):
        env = ChatEnv(rows, [Reward(reward)], order=InOrder())
        options = {"prompts_per_step": 2, "group_size": 2, "steps": 1, "keep": has_signal, "max_refills": 3}
        collector = AsyncCollector(env, ScriptedSampler("Yes"), **options)
        (batch,) = collector
        assert batch["dropped"].tolist() == [history.prompt == "bad" for history in batch["history"]]
        assert batch["action_mask"].any(1).tolist() == [history.prompt == "good" for history in batch["history"]]
        return get_prompt_ids(batch), collector.metrics["groups/sampled"]

    assert collect_first_batch(["bad", "good", "bad", "good"]) == ([1, 3], 4)
    assert collect_first_batch(["bad"]) == ([0], 8)


def test_iteration_inside_a_running_event_loop():
    async def count_batches():
        return len(list(build_delayed_collector([0] * 5)))

    assert asyncio.run(count_batches()) == 3
    assert not get_collector_threads()


def test_each_token_has_the_log_prob_of_its_own_version(compute_reference_log_probs):
    policy = tiny_policy()
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.SGD, lr=0.3))
    model_snapshots = []
    batches = []
    env = ChatEnv(["a", "b", "c"])
    sampling = {"end_tokens": range(3, 8), "max_new_tokens": 300}
    collector = AsyncCollector(env, policy, prompts_per_step=1, group_size=2, steps=12, **sampling)
    for batch in collector:
        model_snapshots.append(policy.create_replica().model)
        batches.append(batch.set("advantage", batch["action_mask"].float()))
        learner.step(learner.score(batch))
        collector.update_weights(learner)
    for batch in batches:
        for version in batch["policy_version"][batch["action_mask"]].unique():
            mask = batch["action_mask"] & (batch["policy_version"] == version)
            torch.testing.assert_close(
                batch["sample_log_probs"][mask],
                compute_reference_log_probs(model_snapshots[version], batch)[mask],
                atol=1e-4,
                rtol=0,
            )
    assert any(len(row["policy_version"][row["action_mask"]].unique()) > 1 for batch in batches for row in batch)


def test_an_episode_that_calls_the_policy_is_redirected_to_the_replica():
    async def query_policy(episode):
        yield
        await policy.sample([5], rlmods.Sampling(max_new_tokens=2))

    policy = tiny_policy()
    batches = iter(AsyncCollector(ChatEnv(["a"], [Dialogue(query_policy)]), policy, steps=5, max_new_tokens=2))
    next(batches)
    policy.model.lm_head.weight.data.fill_(torch.nan)  # As if an optimizer step were in progress.
    assert len(list(batches)) == 4


def test_stale_batches_are_corrected_by_default():
    batch = random_batch()
    uncorrected = GRPOLoss()(batch)["loss"]
    corrected = GRPOLoss(correction=TruncatedIS())(batch)["loss"]
    assert GRPOLoss()(batch.set("staleness", torch.ones(len(batch))))["loss"] == corrected != uncorrected


@pytest.mark.parametrize("options", [{}, {"lora": {"rank": 8}, "kl_coef": 0.001}, {"recipe": "ppo", "kl_coef": 0}])
def test_a_run_learns_evaluates_and_resumes(model_dir, options):
    common_options = {
        "reward_fn": count_lowercase,
        "eval_dataset": ["x"],
        "eval_samples": 32,
        "eval_every": 10,
        "max_new_tokens": 6,
    }
    common_options |= {
        "prompts_per_step": 8,
        "group_size": 4,
        "max_staleness": 2,
        "optimizer": {"lr": 1e-2},
        "progress": False,
    }
    rlmods.train(model_dir, ["a", "b"], steps=15, output_dir="run", **common_options, **options)
    metrics = rlmods.train(
        model_dir, ["a", "b"], steps=40, output_dir="run", resume=True, **common_options, **options
    ).metrics
    assert metrics[-1]["eval/reward/mean"] > metrics[0]["eval/reward/mean"] + 0.1
    assert not get_collector_threads()
    assert metrics[16]["mismatch"] < 1e-4
    assert max(record.get("staleness/max", 0) for record in metrics) == 2
