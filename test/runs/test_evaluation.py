from itertools import combinations
from statistics import fmean

import pytest

from rlmods import InputError, evaluate
from rlmods.envs import ChatEnv, LengthPenalty, MathReward, Reward, Transform, TRLReward
from rlmods.runs.evaluation import estimate_pass_at_k
from rlmods.runs.pass_reward import select_pass_reward
from rlmods.testing import ScriptedSampler


def test_pass_at_k_matches_an_enumeration_of_subsets():
    for correct in range(7):
        for k in range(1, 7):
            subsets = combinations([True] * correct + [False] * (6 - correct), k)
            assert estimate_pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, subsets)))


def test_evaluate_ignores_a_length_penalty_and_does_not_change_the_environment():
    def score_answer(completions):
        return [{"yes": 1, "no": 0}.get(text) for text in completions]

    env = ChatEnv(["a", "b"], [Reward(score_answer), LengthPenalty(8, 8)])
    state = env.state_dict()
    batches = []
    sampler = ScriptedSampler(["yes", "no", "no", "no", "no", "no", "no", "?"])
    metrics = evaluate(sampler, env, samples=4, on_rollouts=batches.append)
    assert [metrics[name] for name in ("pass@1", "pass@2", "pass@4", "reward/missing")] == [0.125, 0.25, 0.5, 1]
    assert (
        metrics["rewards/score_answer"] == pytest.approx(1 / 7) and len(batches[0]) == 8 and env.state_dict() == state
    )
    assert evaluate(sampler, env, samples=4, pass_reward="length", pass_threshold=-0.4)["pass@1"] == 7 / 8
    with pytest.raises(InputError, match="pass@k"):
        evaluate(sampler, env, samples=2, k=[4])


def score_format(completions, **_):
    return [0.5] * len(completions)


def score_correct(completions, **_):
    return [2.0] * len(completions)


def test_prompts_without_any_scored_sample_do_not_pass():
    env = ChatEnv(list("abcd"), [Reward(lambda prompts: [1 if prompts == ["a"] else None], name="check")])
    metrics = evaluate(ScriptedSampler("x"), env, confidence=0.95)
    assert (metrics["pass@1"], metrics["reward/unscored/check"], metrics["prompts"]) == (0.25, 3, 4)
    assert metrics["pass@1/high"] < 0.75


def test_every_k_averages_over_the_same_prompts():
    def score_first_prompt(prompts):
        return [1] * 4 if prompts[0] == "0" else [None, 0, 0, 0]

    metrics = evaluate(
        ScriptedSampler("x"), ChatEnv(list("0123456789"), [Reward(score_first_prompt, name="check")]), samples=4
    )
    assert [metrics[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([0.1] * 3)
    assert metrics["reward/unscored/check"] == 9


def test_a_math_check_that_times_out_is_a_wrong_answer():
    rows = [{"prompt": prompt, "answer": "4"} for prompt in ("easy", "hard")]
    sampler = ScriptedSampler(lambda prompt: r"\boxed{4}" if "easy" in prompt else r"\boxed{9^{9^{9^{9}}}}")
    metrics = evaluate(sampler, ChatEnv(rows, [MathReward(timeout=1)]))
    assert (metrics["pass@1"], metrics["reward/mean"], metrics["reward/unscored/math"]) == (0.5, 0.5, 0)


def test_another_reward_that_is_missing_does_not_fail_a_sample():
    env = ChatEnv(["a"], [Reward(score_correct), Reward(lambda prompts: [None], name="judge")])
    metrics = evaluate(ScriptedSampler("x"), env, pass_reward="score_correct")
    assert (metrics["pass@1"], metrics["reward/unscored/score_correct"], metrics["reward/missing"]) == (1, 0, 1)


@pytest.mark.parametrize(
    "rewards", [[TRLReward([score_format, score_correct])], [Reward(score_format), Reward(score_correct)]]
)
def test_several_rewards_require_pass_reward_before_sampling(rewards):
    env = ChatEnv(["a"], rewards)
    sampler = ScriptedSampler("x")
    with pytest.raises(InputError, match=r"score_format, score_correct\. Choose .* pass_reward="):
        evaluate(sampler, env)
    with pytest.raises(InputError, match="Did you mean 'score_correct'"):
        evaluate(sampler, env, pass_reward="score_corect")
    assert not sampler.prompts
    pass_rates = [evaluate(sampler, env, pass_reward=name)["pass@1"] for name in ("score_format", "score_correct")]
    assert pass_rates == [0, 1]
    assert evaluate(sampler, env, pass_reward="return", pass_threshold=2.5)["pass@1"] == 1


def test_a_leading_math_reward_is_selected_by_default():
    assert select_pass_reward([MathReward(), Reward(score_correct)], None) == "math"
    with pytest.raises(InputError, match="pass_reward="):
        select_pass_reward([Reward(score_correct), MathReward()], None)


class WriteScores(Transform):
    """Writes keys that it does not declare."""

    def __init__(self, *keys):
        self.keys = keys

    def on_end(self, episode):
        for key in self.keys:
            episode[key] = 0.7


@pytest.mark.parametrize(("key", "name"), [("reward", "return"), (("rewards", "won"), "won")])
def test_an_undeclared_reward_is_selected_over_a_length_penalty(key, name):
    env = ChatEnv(["a"], [WriteScores(key), LengthPenalty(7, 7, weight=0.3)])
    metrics = evaluate(ScriptedSampler("abc"), env, pass_threshold=0.7)
    assert (metrics["pass@1"], metrics[f"reward/unscored/{name}"]) == (1, 0) and metrics["rewards/length"] < 0


def test_several_undeclared_rewards_require_pass_reward():
    env = ChatEnv(["a"], [WriteScores(("rewards", "style"), ("rewards", "won"))])
    with pytest.raises(InputError, match="style, won"):
        evaluate(ScriptedSampler("x"), env)


@pytest.mark.parametrize("reward", [Reward(score_format, weight=3), TRLReward(score_format)])
@pytest.mark.parametrize("key", ["reward", ("rewards", "won")])
def test_an_undeclared_reward_with_a_declared_one_requires_pass_reward(key, reward):
    with pytest.raises(InputError, match="pass_reward="):
        evaluate(ScriptedSampler("x"), ChatEnv(["a"], [WriteScores(key), reward]))
    assert evaluate(ScriptedSampler("x"), ChatEnv(["a"], [reward]), pass_threshold=0.5)["pass@1"] == 1


def test_the_samples_of_dropped_prompts_are_unscored_and_do_not_pass():
    env = ChatEnv(["a", *["x" * 200] * 3], [Reward(score_correct)], max_prompt_tokens=100, overlong="drop")
    with pytest.warns(UserWarning, match="3 of 4 prompts"):
        metrics = evaluate(ScriptedSampler("x"), env, samples=2, confidence=0.95)
    names = ["pass@1", "pass@2", "reward/unscored/score_correct", "prompts", "prompts/dropped"]
    assert [metrics[name] for name in names] == [0.25, 0.25, 6, 4, 3] and metrics["pass@1/high"] < 0.75
