"""Task mixes, named evaluation sets and online epochs, through `train` and the commands."""

import csv
import json
from pathlib import Path

import openai
import pytest
import torch

import rlmods
from rlmods import InputError, load_batch
from rlmods.cli import main
from rlmods.envs import ChatEnv, Dialogue, MixedEnv, Reward

SMALL_RUN = {"prompts_per_step": 3, "group_size": 2, "max_new_tokens": 4, "progress": False, "save_every": 0}
MIX = """
tasks:
  math: {data: math.jsonl, reward: math, weight: 2}
  code: {data: code.jsonl, reward: code, tools: python, max_new_tokens: 6}
eval_data: {aime: aime.jsonl, words: words.jsonl}
"""


def count_lowercase(completions):
    return [sum(map(str.islower, completion)) for completion in completions]


def score_target(completions, target):
    return target


def score_answer(completions, answer):
    return answer


def write_mix():
    rows = {name: {"prompt": f"{name}?", "answer": "4"} for name in ("math", "aime", "words")}
    rows["code"] = {"prompt": "Define f.", "tests": "assert f() == 1"}
    for name, row in rows.items():
        Path(f"{name}.jsonl").write_text(json.dumps(row))
    Path("mix.yaml").write_text(MIX)


def create_tasks():
    return {
        "target": {"data": [{"prompt": "a", "target": 5}], "reward": score_target},
        "answer": {"data": [{"q": "b", "answer": 7}], "reward": score_answer, "columns": {"prompt": "q"}},
    }


def test_the_train_command_reports_each_task_and_set(model_dir, capsys):
    write_mix()
    arguments = "steps=1 prompts_per_step=3 group_size=2 max_new_tokens=3 output_dir=run logger=csv"
    main(["train", "mix.yaml", f"model={model_dir}", *arguments.split()])
    output = capsys.readouterr().err
    assert "\n  task code  reward 0  length " in output and "Raise tasks.code.max_new_tokens (now" in output
    assert "\n  eval/aime  reward/mean 0  pass@1 0" in output and "(pass@k reward: math;" in output
    record = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))[-1]
    assert [float(record[f"tasks/{name}/prompts"]) for name in ("math", "code")] == [2, 1]
    assert float(record["tasks/math/reply_length"]) <= 3 < float(record["tasks/code/reply_length"])
    assert "tasks/code/tool_calls" in record and "tasks/math/tool_calls" not in record
    assert list(load_batch("run/rollouts/eval-000001.jsonl")["task"]) == ["aime", "words"]


def test_the_eval_command_evaluates_the_sets_or_else_the_tasks(model_dir, capsys):
    write_mix()
    arguments = ["eval", "mix.yaml", f"model={model_dir}", "max_new_tokens=2", "tasks.code=null"]
    for extra_argument, expected_names in {
        "eval_data.aime.eval_samples=2": ["pass@1", "aime/pass@1", "aime/pass@2", "words/pass@1"],
        "eval_data=null": ["pass@1", "math/pass@1"],
    }.items():
        main([*arguments, extra_argument])
        names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
        assert [name for name in names if "pass@" in name and name[0] != "("] == expected_names


def test_the_eval_command_reads_the_config_of_a_training_run(model_dir, capsys):
    write_mix()
    mix = {"tasks": {"math": {"data": "math.jsonl", "reward": "math", "prompt_order": "adaptive"}}}
    single_task = {"data": "math.jsonl", "reward": "math", "recipe": "dapo"}
    for name, options in {"mix": mix, "single": single_task}.items():
        options = SMALL_RUN | options | {"model": str(model_dir), "eval_data": "aime.jsonl", "steps": 1}
        Path("train.yaml").write_text(json.dumps(options | {"output_dir": name}))
        main(["eval", "train.yaml"])
        assert not Path(name).exists()
        main(["train", "train.yaml"])
        main(["eval", f"{name}/config.yaml", f"model={name}/model", f"output_dir={name}-evaluation"])
        assert f"The evaluated model is {name}/model." in capsys.readouterr().err
        assert load_batch(f"{name}-evaluation/rollouts/eval-000000.jsonl")["history"][0].prompt == "aime?"
    with pytest.raises(SystemExit, match="no use for steps"):
        main(["eval", "train.yaml", "steps=2"])


def test_each_set_is_graded_by_the_task_that_fits_it(model_dir):
    tasks = create_tasks()
    tasks["target"]["eval_data"] = {"nested": [{"prompt": "c", "target": 1}]}
    tasks["answer"]["eval_data"] = [{"q": "c", "answer": 2}]
    eval_data = {
        "inferred": iter([{"q": "c", "answer": 3}]),
        "target": [{"prompt": "c", "q": "c", "target": 4, "answer": 0}],
        "custom": {"data": ["c"], "reward": lambda completions: [5], "reward_weights": [2], "max_new_tokens": 1},
    }
    record = rlmods.train(model_dir, tasks=tasks, eval_data=eval_data, steps=1, **SMALL_RUN).metrics[-1]
    expected = {"nested": 1, "answer": 2, "inferred": 3, "target": 4, "custom": 10}
    assert {name: record[f"eval/{name}/reward/mean"] for name in expected} == expected
    assert (record["eval/reward/mean"], record["eval/custom/reply_length"]) == (4, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eval_data.held_out": [{"prompt": "c", "q": "c", "target": 1, "answer": 1}]}, "tasks target, answer could"),
        ({"eval_data.held_out": ["c"]}, "(?s)'held_out': No task can grade.*'target'.*no column 'q'"),
        ({"tasks.answer.data": [{"q": "b"}]}, "Task 'answer'.*needs the column 'answer'"),
        ({"tasks.answer.columns.target": "q"}, "tasks.answer.columns.target would have no effect"),
        ({"tasks.answer.reward_options.timeout": 1}, "tasks.answer.reward_options.timeout would have no effect"),
        ({"tasks.answer.prompt_order": "adaptiv"}, "Did you mean 'adaptive'"),
        (
            {"reward_options.headers.X-Key": "k", "tasks.target.reward": "http://127.0.0.1:1"}
            | {"tasks.answer.reward": "http://127.0.0.1:2"},
            "several servers",
        ),
    ],
)
def test_an_invalid_mix_is_rejected_before_the_model_loads(options, cause):
    with pytest.raises(InputError, match=cause):
        rlmods.train("./no-such-model", tasks=create_tasks(), **options)


def test_the_adaptive_order_is_rejected_without_a_reward():
    with pytest.raises(InputError, match="prompt_order=adaptive would have no effect"):
        rlmods.train("./no-such-model", ["a"], recipe="distill", teacher="./no-such-model", prompt_order="adaptive")


def test_a_resumed_mix_equals_an_uninterrupted_one(model_dir):
    tasks = {
        "z": {"data": list("abcde"), "weight": 1.7, "prompt_order": "adaptive"},
        "b": {"data": list("fgh"), "max_new_tokens": 7},
    }
    options = SMALL_RUN | {"tasks": tasks, "reward": count_lowercase, "save_every": 9, "optimizer.lr": 1e-2}
    expected = rlmods.train(model_dir, steps=4, **options)
    rlmods.train(model_dir, steps=2, output_dir="run", **options)
    with pytest.raises(InputError, match=r"saved with the tasks \['z', 'b'\], not \['b', 'z'\]"):
        rlmods.train(
            "./no-such-model", output_dir="run", resume=True, **options | {"tasks": dict(sorted(tasks.items()))}
        )
    resumed = rlmods.train(model_dir, steps=4, output_dir="run", resume=True, **options)
    assert resumed.batch["tokens"].tolist() == expected.batch["tokens"].tolist()
    assert resumed.metrics[-1]["grad_norm"] > 0
    torch.testing.assert_close(resumed.policy.state_dict(), expected.policy.state_dict(), atol=0, rtol=0)


def test_the_length_penalty_of_dapo_follows_the_limit_of_each_task(model_dir):
    tasks = {"short": {"data": ["a"]}, "long": {"data": ["b"], "max_new_tokens": 20}}
    trainer = rlmods.train(model_dir, recipe="dapo", tasks=tasks, reward=count_lowercase, steps=1, **SMALL_RUN)
    assert [env.transforms[-1].max_tokens for env in trainer.collector.env.tasks.values()] == [4, 20]


def test_a_mixed_env_takes_further_rewards_and_evaluation_sets(model_dir):
    tasks = {
        "target": ChatEnv([{"prompt": "a", "target": 5}], [Reward(score_target)]),
        "answer": ChatEnv([{"prompt": "b", "answer": 7}], [Reward(score_answer)]),
    }
    env = MixedEnv(tasks, weights={"answer": 2}, sampling={"answer": {"max_new_tokens": 1}})
    options = {"env": env, "eval_data": [{"prompt": "c", "answer": 3}], "pass_reward": "score_answer", "steps": 1}
    record = rlmods.train(model_dir, reward=lambda completions: [1] * len(completions), **options, **SMALL_RUN).metrics[
        -1
    ]
    names = ["tasks/target/reward/mean", "tasks/answer/reward/mean", "tasks/answer/prompts", "eval/reward/mean"]
    assert [record[name] for name in [*names, "eval/reply_length"]] == [6, 8, 2, 4, 1]


def test_an_offline_recipe_measures_each_named_set(model_dir):
    sets = {"first": ["One."], "second": ["Another text."]}
    record = rlmods.train(model_dir, ["Text."], recipe="sft", eval_data=sets, progress=False, save_every=0).metrics[-1]
    assert record["eval/first/loss"] != record["eval/second/loss"]
    assert record["eval/loss"] == pytest.approx((record["eval/first/loss"] + record["eval/second/loss"]) / 2)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_online_epochs_use_each_prompt_once_per_epoch_also_when_extended(model_dir, max_staleness):
    def record_prompts(trainer, metrics):
        prompt_ids.extend(trainer.batch["prompt_id"][::2].tolist())

    prompt_ids = []
    options = SMALL_RUN | {"reward": count_lowercase, "callbacks": record_prompts, "max_staleness": max_staleness}
    options |= {"output_dir": "run", "save_every": 9}
    trainer = rlmods.train(model_dir, list("abcd"), epochs=1, **options)
    assert (sorted(prompt_ids), trainer.collector.total_steps) == ([0, 1, 2, 3], 2)
    trainer = rlmods.train(model_dir, list("abcd"), epochs=2, resume=True, **options)
    assert (sorted(prompt_ids[4:]), trainer.run.step) == ([0, 1, 2, 3], 4)


def test_agents_adapters_and_dialogues_mix_with_their_own_held_out_sets(model_dir):
    def run_agent(row, endpoint):
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            client.chat.completions.create(model="policy", messages=[{"role": "user", "content": row["question"]}])
        return row["score"]

    def play_game(episode):
        yield f"Seed {episode['info']['seed']}"
        if episode["info"]["seed"] < 0:
            raise ValueError("A negative seed.")
        episode["reward"] += episode["info"]["seed"]

    tasks = {
        "agent": {"agent": run_agent, "data": [{"question": "a", "score": 2}], "max_new_tokens": 1},
        "game": {"transforms": Dialogue(play_game), "data": [{"seed": 3}], "eval_data": [{"seed": 4}, {"seed": -1}]},
        "sums": {"env": "reasoning_gym:chain_sum", "env_options": {"size": 4, "eval_size": 2, "instruction": None}},
    }
    tasks["agent"]["eval_data"] = [{"question": "b", "score": 5}]
    with pytest.warns(UserWarning, match="A negative seed"):
        trainer = rlmods.train(model_dir, tasks=tasks, system_prompt="Hi.", failure_reward=-8, steps=1, **SMALL_RUN)
    expected = {
        "tasks/agent/rewards/agent": 2,
        "tasks/agent/reply_length": 1,
        "tasks/game/reward/mean": 3,
        "eval/agent/reward/mean": 5,
        "eval/game/reward/mean": (4 - 8) / 2,
        "eval/game/episodes/failed": 1,
        "eval/sums/prompts": 2,
    }
    assert {name: trainer.metrics[-1][name] for name in expected} == expected
    first_roles = {row["task"]: row["history"][0]["role"] for row in trainer.batch}
    assert first_roles == {"agent": "user", "game": "system", "sums": "system"}


def test_a_recipe_without_rewards_logs_none_for_its_tasks(model_dir):
    tasks = {"a": {"data": ["a"], "eval_data": ["c"]}, "b": {"data": ["b"]}}
    record = rlmods.train(model_dir, recipe="distill", teacher=model_dir, tasks=tasks, steps=1, **SMALL_RUN).metrics[-1]
    assert {"tasks/a/reply_length", "eval/a/loss"} <= record.keys()
    assert [name for name in record if "reward" in name or "pass@" in name] == []


def test_restrict_tools_can_disable_the_tools_column(model_dir):
    def ping() -> str:
        return "pong"

    options = SMALL_RUN | {"dataset": [{"prompt": "a", "tools": ["search"]}], "tools": ping, "reward": count_lowercase}
    with pytest.raises(InputError, match=r"column 'tools'.*'search'"):
        rlmods.train(model_dir, **options)
    trainer = rlmods.train(model_dir, restrict_tools=False, steps=1, **options)
    assert [schema["function"]["name"] for schema in trainer.batch["history"][0].tools] == ["ping"]
