"""Reward timeouts, and rewards that exit."""

import asyncio
import re
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing, suppress

import pytest

from rlmods import InputError
from rlmods.collectors import AsyncCollector, Collector
from rlmods.envs import ChatEnv, Reward, RewardError, TRLReward
from rlmods.envs.rewards.text_reward import TextReward
from rlmods.envs.rewards.timeouts import use_reward_timeout
from rlmods.testing import tiny_policy


@pytest.fixture(scope="module")
def policy():
    return tiny_policy()


@pytest.fixture
def release():
    """An event that stays unset during the test, and then lets abandoned threads end."""
    event = threading.Event()
    yield event
    event.set()


def collect_rewards(policy, reward, timeout, group_count=3, collector_class=Collector):
    reward = reward if isinstance(reward, Reward | TRLReward) else Reward(reward)
    env = ChatEnv(["a"] * group_count, [reward], reward_timeout=timeout)
    (batch,) = collector_class(env, policy, prompts_per_step=group_count, group_size=1, max_new_tokens=1)
    return batch["reward"].tolist()


def return_ones(completions):
    return [1.0] * len(completions)


def build_hanging_reward(name, release):
    def block(completions):
        release.wait()

    def catch_exceptions(completions):
        while not release.is_set():
            with suppress(Exception):
                time.sleep(0.01)

    def return_after_interrupt(completions):
        with suppress(BaseException):
            release.wait()
        return [1.0]

    def hold_gil(completions):
        re.fullmatch("(a+)+b", "a" * 100)

    async def wait_forever(completions):
        await asyncio.Event().wait()

    async def poll_forever(completions):
        while True:
            await asyncio.sleep(0.01)

    async def block_in_child_task(completions):
        async def block_child():
            release.wait()

        await asyncio.gather(block_child())

    async def block_in_thread(completions):
        await asyncio.to_thread(release.wait)

    async def ignore_cancellation(completions):
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(1.5)

    return locals()[name]


@pytest.mark.parametrize(
    "name",
    [
        *("block", "catch_exceptions", "return_after_interrupt", "hold_gil", "wait_forever", "poll_forever"),
        *("block_in_child_task", "block_in_thread", "ignore_cancellation"),
    ],
)
def test_a_reward_that_hangs_times_out(policy, release, name):
    with pytest.raises(RewardError, match=rf"'{name}' timed out.* reward_timeout=0\.1 "):
        collect_rewards(policy, build_hanging_reward(name, release), 0.1)
    assert collect_rewards(policy, return_ones, None) == [1, 1, 1]


@pytest.mark.parametrize("name", ["block", "catch_exceptions", "wait_forever"])
@pytest.mark.parametrize("context", ["async collector", "notebook"])
def test_a_reward_times_out_outside_the_main_thread(policy, release, name, context):
    def collect_in_context(reward, timeout):
        async def run_cell():
            return collect_rewards(policy, reward, timeout)

        if context == "notebook":
            return asyncio.run(run_cell())
        return collect_rewards(policy, reward, timeout, collector_class=AsyncCollector)

    with pytest.raises(RewardError, match=f"'{name}' timed out"):
        collect_in_context(build_hanging_reward(name, release), 0.1)
    assert collect_in_context(return_ones, None) == [1, 1, 1]


def test_the_first_timeout_fails_the_groups_that_are_ready(policy, release):
    calls = []
    with pytest.raises(RewardError, match="timed out"):
        collect_rewards(policy, TRLReward(lambda completions: calls.append(1) or release.wait()), 0.1, group_count=8)
    assert len(calls) == 1


def test_a_batched_reward_times_out(policy, release):
    class BlockingReward(TextReward):
        def score_batch(self, contents):
            release.wait()

    with pytest.raises(RewardError, match="'batched' timed out"):
        collect_rewards(policy, BlockingReward(None, 1.0, "batched"), 0.1)


def test_the_timeout_has_a_default_and_applies_to_score(release):
    assert ChatEnv(["a"]).reward_timeout == 900
    with pytest.raises(InputError, match="reward_timeout must be at least"):
        ChatEnv(["a"], reward_timeout=0)
    with use_reward_timeout(0.1), pytest.raises(RewardError, match="timed out"):
        Reward(build_hanging_reward("block", release)).score(completions=["a"])


@pytest.mark.parametrize("queue", ["synchronous", "in order", "interleaved", "batched"])
def test_queueing_behind_other_groups_does_not_time_out(policy, queue):
    """Each of 20 groups needs 0.04 s of a shared resource, so the last waits for longer than the timeout."""
    lock = asyncio.Lock()

    def score_synchronously(completions):
        time.sleep(0.04)
        return [1.0]

    async def score_with_lock(completions):
        for seconds in [0.04] if queue == "in order" else [0.005] * 8:
            async with lock:
                await asyncio.sleep(seconds)
        return [1.0]

    class BatchedReward(TextReward):
        def score_batch(self, contents):
            return [score_synchronously([content])[0] for content in contents]

    rewards = {"synchronous": score_synchronously, "batched": BatchedReward(None, 1.0, "batched")}
    assert collect_rewards(policy, rewards.get(queue, score_with_lock), 0.5, group_count=20) == [1] * 20


def test_a_busy_event_loop_does_not_time_out(policy):
    async def score(completions):
        for _ in range(8):
            asyncio.get_running_loop().call_soon(time.sleep, 0.11)  # As the sampler's steps block the loop.
            await asyncio.sleep(0.001)
        return [1.0]

    assert collect_rewards(policy, score, 0.3, group_count=1) == [1]


def test_a_synchronous_reward_can_use_alarms_and_thread_bound_objects(policy):
    def raise_timeout(*_):
        raise TimeoutError

    def score(completions):
        with suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(60)
        return list(database.execute("select 1").fetchone())

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    try:
        with closing(sqlite3.connect(":memory:")) as database:
            assert collect_rewards(policy, score, 30) == [1, 1, 1]
    finally:
        signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize("collector_class", [Collector, AsyncCollector])
def test_system_exit_in_a_reward_is_an_error(policy, collector_class):
    async def exit_later(completions):
        await asyncio.sleep(0)
        sys.exit(0)

    async def exit_in_child_task(completions):
        await asyncio.gather(exit_later(completions))

    for reward in (lambda completions: sys.exit(0)), exit_later:
        with pytest.raises(RewardError, match=r"raised SystemExit\(0\) \(.*test_reward_failures\.py"):
            collect_rewards(policy, reward, 30, collector_class=collector_class)
    with pytest.raises(InputError, match=r"raised SystemExit\(0\) \(.*test_reward_failures\.py"):
        collect_rewards(policy, exit_in_child_task, 30, collector_class=collector_class)
    assert collect_rewards(policy, return_ones, 30, collector_class=collector_class) == [1, 1, 1]


def test_the_location_of_a_system_exit_skips_a_wrapper_of_sys_exit(policy, monkeypatch):
    namespace = {}
    exec(compile("def exit(code): raise SystemExit(code)", "exit_hooks.py", "exec"), namespace)
    monkeypatch.setattr(sys, "exit", namespace["exit"])
    with pytest.raises(RewardError, match=r"raised SystemExit\(0\) \(.*test_reward_failures\.py"):
        collect_rewards(policy, lambda completions: sys.exit(0), 30)
