"""Each option has the effect that its help describes, or raises `InputError`."""

import json
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml

import rlmods
from rlmods import InputError, Recipe
from rlmods.cli import main
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, Dialogue, LengthPenalty, Reward
from rlmods.objectives import GroupAdvantage, GRPOLoss, PPOClip
from rlmods.recipes.options import build_config
from rlmods.testing import ScriptedSampler, tiny_policy, tiny_tokenizer

SMALL_RUN = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 4, "progress": False}


def score_one(completions):
    return [1.0] * len(completions)


def build_custom_recipe(config, width=0.2):
    return Recipe(GroupAdvantage(), GRPOLoss(surrogate=PPOClip(high=width)))


@pytest.mark.parametrize(
    ("penalty", "pass_reward"),
    [(LengthPenalty(4), None), (Reward(lambda lengths: [-1] * len(lengths), name="score_one"), "score_one_2")],
)
def test_pass_at_k_reads_the_reward_when_a_penalty_precedes_it(penalty, pass_reward):
    options = SMALL_RUN | {"transforms": [penalty], "pass_reward": pass_reward}
    trainer = rlmods.train(tiny_policy(), ["a", "b"], reward_fn=score_one, eval_dataset=["c"], **options)
    assert trainer.metrics[0]["eval/pass@1"] == 1


def test_dapo_penalizes_the_longest_completion_and_not_the_total_length():
    def send_followups(episode):
        for turn in range(3):
            yield f"More {turn}."

    config = build_config({"recipe": "dapo", "max_new_tokens": 10, "algorithm.overlong_buffer": 4})
    (penalty,) = config.algorithm.build(config).transforms
    for completions, expected in ((["abc"], 0), (["abc", "abcdefg"], -0.5)):
        sampler = ScriptedSampler(completions, tiny_tokenizer())
        (batch,) = Collector(
            ChatEnv(["a"], [Dialogue(send_followups), penalty]), sampler, group_size=1, max_new_tokens=10
        )
        assert batch["sampled_tokens"] > 10 and batch["reward"] == expected


def test_a_custom_recipe_takes_custom_options(model_dir):
    options = {"reward_fn": score_one, "recipe": build_custom_recipe, "output_dir": "run", **SMALL_RUN}
    with pytest.raises(InputError, match=r"takes algorithm\.own\.width"):
        rlmods.train(model_dir, ["a"], algorithm={"width": 0.7}, **options)
    with pytest.raises(InputError, match=r"algorithm\.own\.wide is not a custom argument"):
        rlmods.train(model_dir, ["a"], algorithm={"own": {"wide": 0.7}}, **options)
    trainer = rlmods.train(model_dir, ["a"], algorithm={"own": {"width": 0.7}}, **options)
    assert trainer.recipe.loss.surrogate.high == 0.7
    with pytest.raises(InputError, match=r"saved with algorithm\.own\.width=0.7"):
        rlmods.train(model_dir, ["a"], resume=True, **options)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"recipe": build_custom_recipe, "kl_coef": 0.1}, "kl_coef"),
        ({"recipe": build_custom_recipe, "entropy_coef": 0.1}, "entropy_coef"),
        ({"tokenizer": tiny_tokenizer()}, "tokenizer"),
    ],
)
def test_unused_options_are_rejected(options, name):
    with pytest.raises(InputError, match=f"{name} would have no effect"):
        rlmods.train(tiny_policy(), ["a"], reward_fn=score_one, **options)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"eval_episodes": 0, "eval_every": 2}, "eval_every"),
        ({"save_every": 0, "keep_checkpoints": 5}, "keep_checkpoints"),
        ({"env": {"name": lambda: gymnasium.make_vec("CartPole-v1", 2), "count": 3}}, "env.count"),
        ({"env": {"name": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "eval_episodes": 5}, "eval_episodes"),
    ],
)
def test_unused_gym_options_are_rejected(options, name):
    with pytest.raises(InputError, match=f"{name} would have no effect"):
        rlmods.train(recipe="gym_ppo", **options)


def test_the_saved_config_omits_the_kl_coef_of_a_replaced_component():
    options = {"recipe": "ppo", "advantage": rlmods.objectives.GAE(), "output_dir": "run", **SMALL_RUN}
    rlmods.train(tiny_policy(), ["a"], reward_fn=score_one, **options)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["kl_coef"] == 0


def test_an_offline_evaluation_reads_the_users_columns():
    def match_target(completions, target=None):
        return [float(value == "x") for value in target or [None] * len(completions)]

    rows = [{"prompt": "a", "completion": "b", "gold": "x"}]
    options = {"eval_reward": match_target, "columns": {"target": "gold"}, "max_new_tokens": 2, "progress": False}
    assert rlmods.train(tiny_policy(), rows, recipe="sft", eval_dataset=rows, **options).metrics[0]["eval/pass@1"] == 1


@pytest.mark.parametrize(
    ("options", "cached_count"), [({}, 0), ({"steps": 1}, 0), ({"steps": 2}, 4), ({"epochs": 2}, 4)]
)
def test_reference_log_probs_of_a_large_dataset_are_cached_only_for_multiple_epochs(options, cached_count, monkeypatch):
    monkeypatch.setattr("rlmods.training.builder.ROWS_IN_MEMORY", 1)
    rows = [{"prompt": prompt, "chosen": "x", "rejected": "y"} for prompt in "ab"]
    trainer = rlmods.train(tiny_policy(), rows, recipe="dpo", batch_size=2, progress=False, **options)
    assert len(trainer.learner.state_dict()["reference"]["lengths"]) == cached_count


def test_prepare_checks_prompts_against_max_tokens(model_dir, capsys):
    Path("data.jsonl").write_text(json.dumps({"prompt": "word " * 20}))
    main(["prepare", "data.jsonl", f"model={model_dir}", "max_tokens=32"])
    assert "1 rows are overlong" in capsys.readouterr().out


def test_a_metric_is_the_mean_of_the_episodes_that_have_it():
    def record_metric(episodes):
        episodes[0]["metrics", "seen"] = torch.tensor(3.0)
        return [0] * len(episodes)

    assert rlmods.train(tiny_policy(), ["a"], reward_fn=record_metric, **SMALL_RUN).metrics[-1]["seen"] == 3


def test_a_recipe_penalty_does_not_hide_a_constant_reward():
    def build_noisy_recipe(config):
        noise = Reward(lambda completions: [sum(text.encode()) for text in completions], name="penalty")
        return Recipe(GroupAdvantage(), GRPOLoss(), [noise])

    with pytest.warns(UserWarning, match="rewards/score_one has not changed"):
        rlmods.train(tiny_policy(), ["a"], reward_fn=score_one, recipe=build_noisy_recipe, **SMALL_RUN | {"steps": 5})
