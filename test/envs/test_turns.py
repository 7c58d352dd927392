"""Rewards, timeouts and `SystemExit` in the user code of an episode."""

import asyncio
import math
import selectors
import sys

import pytest

from rlmods import InputError
from rlmods.collectors import AsyncCollector, Collector
from rlmods.envs import ChatEnv, Dialogue, Tools, Transform
from rlmods.testing import ScriptedSampler
from rlmods.utils.timeouts import CumulativeTimeout

CALL = '<tool_call>{"name": "act", "arguments": {}}</tool_call>'


def collect_batch(transform, collector_class=Collector, **limits):
    env = ChatEnv(["Go"], [transform], **limits)
    (batch,) = collector_class(env, ScriptedSampler(CALL), group_size=1)
    return batch


def build_transform(location, action):
    """Return a transform that calls `action(episode)` at `location`."""

    def act(episode):
        action(episode)

    def run_dialogue(episode):
        yield
        action(episode)

    async def run_async_dialogue(episode):
        yield
        action(episode)

    def run_dialogue_cleanup(episode):
        try:
            while True:
                yield "More."
        finally:
            action(episode)

    scripts = {"dialogue": run_dialogue, "async dialogue": run_async_dialogue, "cleanup": run_dialogue_cleanup}
    if location in scripts:
        return Dialogue(scripts[location])
    if location == "tool":
        return Tools([act])
    transform = Transform()
    setattr(transform, location, action)
    return transform


@pytest.mark.parametrize("value", [math.inf, -math.inf, 1e39])
@pytest.mark.parametrize("location", ["tool", "dialogue", "cleanup", "on_reset", "on_turn", "on_end"])
def test_an_infinite_reward_is_an_error(location, value):
    def set_reward(episode):
        episode["reward"] = value

    with pytest.raises(InputError, match=r'set episode\["reward"\] to -?(inf|1e\+39)'):
        collect_batch(build_transform(location, set_reward), max_turns=2)


@pytest.mark.parametrize(("location", "source"), [("tool", "'act'"), ("on_turn", "on_turn"), ("on_end", "on_end")])
def test_an_infinite_token_reward_is_an_error_that_names_its_source(location, source):
    def set_token_reward(episode):
        episode["token_rewards"][-1] = math.inf

    with pytest.raises(InputError, match=rf'{source}.* set episode\["token_rewards"\] to inf'):
        collect_batch(build_transform(location, set_token_reward), max_turns=2)


def test_a_nan_reward_is_missing():
    batch = collect_batch(build_transform("on_turn", lambda episode: episode.set("reward", math.nan)))
    assert batch["reward"].isnan().all()


@pytest.mark.parametrize("collector_class", [Collector, AsyncCollector])
@pytest.mark.parametrize("location", ["dialogue", "async dialogue", "cleanup", "on_reset", "on_turn", "on_end"])
def test_system_exit_is_an_error(location, collector_class):
    with pytest.raises(InputError, match=r"raised SystemExit\(0\)"):
        collect_batch(build_transform(location, lambda episode: sys.exit(0)), collector_class, max_turns=2)


def test_max_seconds_adds_up_short_tool_waits():
    async def act() -> None:
        await asyncio.sleep(0.04)

    batch = collect_batch(Tools([act]), max_turns=75, max_seconds=1)
    assert batch["truncated"].all() and 1 < batch["turns"] < 75


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Advances its clock instead of sleeping. Other work blocks each iteration for `blocked_seconds`."""

    def __init__(self, blocked_seconds):
        self.now = 0.0

        def advance_clock(timeout):
            self.now += blocked_seconds or timeout
            return []

        selector = selectors.SelectSelector()
        selector.select = advance_clock
        super().__init__(selector)

    def time(self):
        return self.now


def measure_expiry(wait_seconds, wait_count, blocked_seconds=0.0):
    """Return the virtual time at which a timeout of 1 s expires, or None."""

    async def wait_repeatedly():
        timeout = CumulativeTimeout(1)
        for _ in range(wait_count):
            async with timeout.measure():
                await asyncio.sleep(wait_seconds)
            if timeout.expired:
                return asyncio.get_running_loop().time()
        return None

    return asyncio.run(wait_repeatedly(), loop_factory=lambda: VirtualTimeLoop(blocked_seconds))


@pytest.mark.parametrize("wait_seconds", [0.0004, 0.003, 0.04, 0.3, 60])
def test_a_timeout_expires_on_time_for_waits_of_any_length(wait_seconds):
    assert 0.999 <= measure_expiry(wait_seconds, 3000) <= 1.05


@pytest.mark.parametrize("blocked_seconds", [0.01, 0.04, 5])
def test_a_blocked_event_loop_does_not_count_towards_a_timeout(blocked_seconds):
    assert measure_expiry(0.001, 100, blocked_seconds) is None


@pytest.mark.parametrize(("wait_seconds", "latest_expiry"), [(60, 1.2), (0.04, 3)])
def test_a_timeout_expires_while_sampling_never_pauses(wait_seconds, latest_expiry):
    assert 1 <= measure_expiry(wait_seconds, 75, blocked_seconds=0.005) <= latest_expiry
