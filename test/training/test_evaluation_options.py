"""The reward that pass@k reads in `train` and `rlmods eval`, and the seed of an evaluation."""

import json
from pathlib import Path

import pytest
import yaml

import rlmods
from rlmods import InputError
from rlmods.cli import main
from rlmods.envs import ChatEnv, MathReward, Reward, TRLReward
from rlmods.reports.findings import diagnose_metrics
from rlmods.testing import tiny_policy

SMALL_RUN = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2, "eval_dataset": ["b"]}
PLUGINS = """
import random

def score_randomly(completions):
    return [random.random() for _ in completions]

def score_none(completions):
    return [None] * len(completions)
"""


def score_format(completions, **_):
    return [0.5] * len(completions)


def score_correct(completions, **_):
    return [2.0] * len(completions)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward_fn": TRLReward([score_format, score_correct])}, "score_format, score_correct.*pass_reward="),
        ({"reward_fn": [score_format, score_correct]}, "score_format, score_correct.*pass_reward="),
        ({"reward_fn": score_correct, "pass_reward": "correct"}, "Did you mean 'score_correct'"),
        ({"reward_fn": score_correct, "pass_reward": "score_correct", "eval_dataset": None}, "would have no effect"),
    ],
)
def test_a_bad_pass_reward_is_an_error_before_the_model_loads(options, cause):
    with pytest.raises(InputError, match=cause):
        rlmods.train("./no-such-model", ["a"], **SMALL_RUN | options)


@pytest.mark.parametrize("reward", [MathReward(), Reward(score_correct)])
@pytest.mark.parametrize("option", ["env", "transforms"])
def test_rewards_in_both_the_transforms_and_the_reward_option_need_a_choice(option, reward):
    rows = [{"prompt": "a", "answer": "4"}]
    source = {"env": ChatEnv(rows, [reward])} if option == "env" else {"dataset": rows, "transforms": [reward]}
    with pytest.raises(InputError, match=f"{reward.name}, score_format.*pass_reward="):
        rlmods.train("./no-such-model", reward_fn=score_format, **SMALL_RUN | source | {"eval_dataset": rows})


def test_pass_reward_selects_the_reward_and_the_progress_line_names_it(capsys):
    reward = TRLReward([score_format, score_correct])
    trainer = rlmods.train(tiny_policy(), ["a"], reward_fn=reward, pass_reward="score_correct", **SMALL_RUN)
    assert trainer.metrics[0]["eval/pass@1"] == 1
    output = capsys.readouterr().err
    assert "eval/pass@1 1" in output and "(pass@k reward: score_correct; samples without it: 0)" in output


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "score_correct"),
        ({"reward_fn": Reward(score_format, name="extra")}, "score_correct"),
        ({"pass_reward": "score_format"}, "score_format"),
        ({"eval_reward": score_format}, "score_format"),
    ],
)
def test_the_main_reward_of_an_environment_is_kept(options, name):
    env = ChatEnv(["a"], [Reward(score_format), Reward(score_correct)])
    env.main_reward = "score_correct"
    trainer = rlmods.train(tiny_policy(), env=env, **SMALL_RUN | options)
    assert trainer.metrics[0]["eval/pass@1"] == (name == "score_correct")
    assert f"eval/reward/unscored/{name}" in trainer.metrics[0]
    assert env.main_reward == trainer.collector.env.main_reward == "score_correct"


def test_a_run_of_version_0_1_with_several_rewards_resumes_with_the_first(model_dir):
    options = SMALL_RUN | {"reward_fn": [score_correct, score_format], "output_dir": "run"}
    rlmods.train(model_dir, ["a"], pass_reward="score_correct", **options)
    config_path = Path("run/config.yaml")
    config = yaml.safe_load(config_path.read_text())
    del config["pass_reward"]
    config_path.write_text(yaml.safe_dump(config))
    for steps in 2, 3:
        trainer = rlmods.train(model_dir, ["a"], resume=True, **options | {"steps": steps})
        assert trainer.metrics[-1]["eval/reward/unscored/score_correct"] == 0


@pytest.fixture
def eval_arguments(model_dir):
    Path("data.json").write_text('["a", "b"]')
    Path("plugins.py").write_text(PLUGINS)
    return ["eval", f"model={model_dir}", "data=data.json", "max_new_tokens=2"]


def test_the_eval_command_seeds_user_code(eval_arguments):
    means = []
    for index, seed in enumerate([1, 1, 2]):
        main([*eval_arguments, "reward=plugins.py:score_randomly", f"seed={seed}", f"output_dir=run{index}"])
        means.append(json.loads(Path(f"run{index}/metrics.jsonl").read_text())["eval/reward/mean"])
    assert means[0] == means[1] != means[2]


def test_the_eval_command_and_the_report_count_unscored_samples(eval_arguments, capsys):
    arguments = [*eval_arguments, "reward=[plugins.py:score_randomly,plugins.py:score_none]", "output_dir=run"]
    with pytest.raises(SystemExit, match="score_randomly, score_none"):
        main([*arguments, "model=./no-such-model"])
    main([*arguments, "pass_reward=score_none"])
    assert "(pass@k reward: score_none; samples without it: 2)" in capsys.readouterr().out
    metrics = json.loads(Path("run/metrics.jsonl").read_text())
    assert metrics["eval/pass@1"] == 0
    assert "2 held-out samples had no reward" in diagnose_metrics([metrics])[0]["text"]


def test_a_plugin_that_exits_on_import_is_an_error(eval_arguments):
    Path("script.py").write_text("raise SystemExit(0)")
    with pytest.raises(SystemExit, match=r"script\.py raised SystemExit\(0\)"):
        main([*eval_arguments, "reward=script.py:score"])
