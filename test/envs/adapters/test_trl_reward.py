import math

import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import rlmods
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Reward, RewardError, TRLReward
from rlmods.testing import ScriptedSampler, tiny_tokenizer


def collect_batch(rows, reward, completion="<think>So.</think> 4"):
    sampler = ScriptedSampler(lambda prompt: completion, tiny_tokenizer())
    batch = next(iter(Collector(ChatEnv(rows, [reward]), sampler, prompts_per_step=len(rows), group_size=1)))
    return batch[batch["prompt_id"].argsort()]


def test_trl_reward_functions_run_unchanged():
    reward = TRLReward([think_format_reward, get_soft_overlong_punishment(25, 8)], weights=[1, 2])
    batch = collect_batch([{"prompt": [{"role": "user", "content": "2 + 2?"}]}], reward)
    assert batch["reward"].tolist() == [1 + 2 * (17 - int(batch["action_mask"].sum())) / 8] != [1]


def test_none_means_that_a_function_does_not_apply():
    def grade_math(prompts, completions, task, **kwargs):
        assert (prompts, completions) == (["Q"], ["<think>So.</think> 4"])
        return [1.0 if name in ("maths", "both") else None for name in task]

    async def code(task, log_metric, log_extra, **kwargs):
        log_metric("checked", 3)
        log_extra("verdict", task)
        return [10.0 if name in ("code", "both") else None for name in task]

    tasks = ["maths", "code", "both", "neither"]
    batch = collect_batch([{"prompt": "Q", "task": task} for task in tasks], TRLReward([grade_math, code]))
    assert batch["reward"].tolist() == pytest.approx([1, 10, 11, math.nan], nan_ok=True)
    assert batch["rewards", "code"].isnan().tolist() == [True, False, False, True]
    assert [info["log_extra"]["verdict"] for info in batch["info"]] == tasks and (
        batch["metrics", "checked"] == 3
    ).all()


def test_train_applies_reward_weights_to_a_trl_reward(model_dir):
    reward = TRLReward(lambda completions, trainer_state, **kwargs: [trainer_state.global_step] * len(completions))
    trainer = rlmods.train(model_dir, ["a"], reward_fn=reward, reward_weights=[2], steps=3, max_new_tokens=2)
    assert [record["reward/mean"] for record in trainer.metrics] == [0, 2, 4]


@pytest.mark.parametrize("reward_class", [Reward, TRLReward])
def test_the_error_of_a_function_that_expects_messages_names_the_fix(reward_class):
    with pytest.raises(RewardError, match=r"wrap it in rlmods\.envs\.TRLReward, and write each prompt"):
        collect_batch([{"prompt": "2 + 2?"}], reward_class(think_format_reward))


def test_reward_weights_for_the_wrapped_functions_name_the_fix(model_dir):
    with pytest.raises(rlmods.InputError, match="pass its argument weights"):
        rlmods.train(model_dir, ["Q"], reward_fn=TRLReward([think_format_reward] * 2), reward_weights=[1, 2])
