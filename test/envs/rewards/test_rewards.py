import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from trl.rewards import get_soft_overlong_punishment

from rlmods import InputError
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, LengthPenalty, MathReward, Reward, RewardError, Transform
from rlmods.testing import ScriptedSampler, check_transform

ROWS = [{"prompt": "Q?", "answer": "4", "level": 3}]
INTRACTABLE_ANSWER = r"\boxed{9^{9^{9^{9}}}}"


def collect_batch(*transforms, rows=ROWS, completions=("a", "bb", "4", "dddd")):
    return next(iter(Collector(ChatEnv(rows, transforms), ScriptedSampler(completions), group_size=4)))


@pytest.fixture(scope="module")
def math_reward():
    return MathReward()


def test_a_function_receives_its_named_arguments_for_the_whole_group():
    arguments = {}

    def spy(samples, level, optional="default", **rest):
        arguments.update(rest, samples=samples, level=level, optional=optional)
        return [0] * len(samples)

    collect_batch(Reward(spy))
    assert arguments.pop("histories")[1][-1] == {"role": "assistant", "content": "bb"}
    assert arguments == {
        "prompts": ["Q?"] * 4,
        "completions": ["a", "bb", "4", "dddd"],
        "final_responses": ["a", "bb", "4", "dddd"],
        "reasoning_traces": [""] * 4,
        "samples": ["Q?a", "Q?bb", "Q?4", "Q?dddd"],
        "lengths": [2, 3, 2, 5],
        "truncated": [False] * 4,
        "answer": ["4"] * 4,
        "level": [3] * 4,
        "optional": "default",
    }


def test_weighted_components_are_each_kept_and_a_missing_one_makes_the_sum_missing():
    async def grade(completions):
        return [None, 1, True, np.float32(0.5)]

    size = Reward(lambda lengths: torch.tensor(lengths), weight=0.5)
    ones = Reward(lambda prompts: np.ones(4))
    batch = collect_batch(size, Reward(grade, weight=-2), ones)
    assert batch["rewards", "lambda"].tolist() == [2, 3, 2, 5] and batch["rewards", "lambda_2"].tolist() == [1] * 4
    assert batch["reward"][0].isnan() and batch["reward"][1:].tolist() == [0.5, 0, 2.5]


def test_async_rewards_overlap_and_keep_their_loop_across_steps():
    barrier = asyncio.Barrier(3)  # It opens only if three groups wait at once, and is bound to its first loop.

    async def wait_for_other_groups(completions):
        await asyncio.wait_for(barrier.wait(), 10)
        return [1.0] * len(completions)

    collector = Collector(
        ChatEnv(ROWS, [Reward(wait_for_other_groups)]), ScriptedSampler("a"), prompts_per_step=3, steps=2
    )
    assert [batch["reward"].sum() for batch in collector] == [24, 24]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ([1.0], "'grader' returned 1 values for 4 completions"),
        (1.0, "must return a list of 4"),
        (["1"] * 4, "returned '1'"),
        ([math.inf] * 4, "returned inf"),
    ],
)
def test_bad_results_name_the_function(result, cause):
    with pytest.raises(RewardError, match=cause):
        collect_batch(Reward(lambda completions: result, name="grader"))


def test_a_reward_that_raises_is_named_with_its_line_and_row():
    def divide(completions):
        return 1 / 0

    with pytest.raises(
        RewardError, match=r"row 1: The reward 'divide' raised ZeroDivisionError.*test_rewards\.py, line"
    ):
        collect_batch(Reward(divide))


def test_a_missing_column_is_found_before_sampling_unless_a_transform_writes_it():
    class Solve(Transform):
        out_keys = (("info", "answer"),)

        def on_reset(self, episode):
            episode["info"]["answer"] = 4

    with pytest.raises(InputError, match=r"row 2: The reward 'math' needs the column 'answer'.*'answers'"):
        ChatEnv([*ROWS, {"prompt": "x", "answers": "1"}], [MathReward()])
    with pytest.raises(InputError, match=r"row 1.*needs text or a number"):
        ChatEnv([{"prompt": "x", "answer": " "}], [MathReward()])
    assert collect_batch(Solve(), MathReward(), rows=["Q?"])["reward"].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So 4.", "4", 1),
        ("#### 42\n" + "That took 3 steps, as you can see. " * 15, "42", 1),
        ("It costs $1,234.00", 1234, 1),
        ("3", "-3", 0),
        ("The total is 72 clips.", "48/2 = <<48/2=24>>24 clips.\n#### 72", 1),
        ("The total is 24.", "48/2 = <<48/2=24>>24 clips.\n#### 72", 0),
        ("#### 1. Add them\nThat gives 9.", "9", 1),
        ("#### 1,000", "1000", 1),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"so \boxed{1+x}", "x+1", 1),
        ("2", r"2\sqrt{3}", 0),
        ("18", "$18", 1),
        ("42", "The answer is 42", 1),
        ("0.00001", 1e-05, 1),
        ("", "4", 0),
    ],
)
def test_math_answers(math_reward, completion, answer, expected):
    assert math_reward.score(completions=[completion], answer=[answer]) == [expected]


def test_math_timeouts_apply_in_threads_and_exclude_queue_time():
    reward = MathReward(timeout=1)
    reward.score(completions=["2/2"], answer=["1"])
    start_time = time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        first_timeout, second_timeout, correct = pool.map(
            lambda text: reward.score(completions=[text], answer=["4"])[0],
            [INTRACTABLE_ANSWER, INTRACTABLE_ANSWER, "8/2"],
        )
    assert (first_timeout, second_timeout, correct) == (0, 0, 1)
    assert time.monotonic() - start_time < 60


def test_length_penalty_matches_trl():
    expected = get_soft_overlong_punishment(20, 5)([[0] * length for length in range(25)])
    assert LengthPenalty(20, 5).score(lengths=range(25)) == pytest.approx(expected)


def test_built_in_rewards_satisfy_the_transform_contract(math_reward):
    assert check_transform(math_reward)["reward"].tolist() == [1, 0, 0] * 2
    check_transform(LengthPenalty(10))


def test_a_decimal_comma_is_not_only_a_list(math_reward):
    completions = ["3,5", "It is 3.5.", "\\boxed{3,5}", "35", "5", "1000", "1", "0.125"]
    answers = ["3,5"] * 5 + ["1,000"] * 2 + ["0,125"]
    assert math_reward.score(completions=completions, answer=answers) == [1, 1, 1, 0, 0, 1, 0, 1]


def test_score_accepts_message_prompts():
    def measure_history(histories, prompts):
        return [len(chat) + len(prompt) / 10 for chat, prompt in zip(histories, prompts, strict=True)]

    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert Reward(measure_history).score(prompts=[chat, "b"], completions=["c", "c"]) == [3.3, 2.1]
