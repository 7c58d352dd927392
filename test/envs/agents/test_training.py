"""Agents in `rlmods.train` and in the commands."""

import json
import sys
from pathlib import Path

import pytest
import torch

import rlmods
from rlmods.cli import main
from rlmods.recipes.registry import RECIPES
from rlmods.testing import tiny_model, tiny_policy

OPTIONS = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 4, "steps": 2, "progress": False, "save_every": 0}
ROWS = [{"topic": "cats"}, {"topic": "dogs"}]
ONLINE_RECIPES = ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo", "online_dpo", "distill"]
ONLINE_RECIPES += ["sapo", "gdpo", "shift_mask"]
AGENT_FILE = """
import json, os, sys

import openai


def write_draft(client, row):
    messages = [{"role": "user", "content": row["topic"]}]
    return client.chat.completions.create(model="gpt", messages=messages).choices[0].message.content


def run_agent(row, endpoint):
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        draft = write_draft(client, row)
        return sum(write_draft(client, {"topic": f"Shorten: {draft}"}).encode()) / 1000


if __name__ == "__main__":
    draft = write_draft(openai.OpenAI(), json.load(sys.stdin))
    with open(os.environ["RLMODS_REWARD_FILE"], "w") as file:
        print(sum(draft.encode()) / 1000, file=file)
"""


@pytest.fixture
def agent_file():
    Path("agent.py").write_text(AGENT_FILE)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))


@pytest.fixture(scope="module")
def run_agent(connect_anthropic):
    def run(row, endpoint):
        """Make three requests in two rows, the second of which has a different prompt in each episode."""

        def request_text(*texts):
            messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
            message = connect_anthropic(endpoint).messages.create(model="claude", max_tokens=99, messages=messages)
            return message.content[0].text

        draft = request_text(row["topic"])
        summary = request_text(row["topic"], draft, "Summarize.")
        return sum(request_text(f"Summary: {summary}").encode()) / 1000

    return run


def load_rollouts(run_directory, name="step-000001"):
    return rlmods.load_batch(Path(run_directory, "rollouts", f"{name}.jsonl"))


def assert_weights_changed(trainer):
    assert not torch.equal(trainer.policy.model.lm_head.weight, tiny_model().lm_head.weight)


def test_all_online_recipes_are_listed():
    assert {name for name, section in RECIPES.items() if not section.form} == set(ONLINE_RECIPES)


@pytest.mark.parametrize("recipe", ONLINE_RECIPES)
def test_every_online_recipe_trains_an_agent_with_several_rows(recipe, run_agent, model_dir):
    options = OPTIONS | {"steps": 1, "minibatch_size": 6 if recipe in ("grpo", "online_dpo") else None}
    if recipe == "distill":
        options["teacher"] = tiny_policy(seed=1)

    def run_unscored_agent(row, endpoint):
        run_agent(row, endpoint)

    agent = run_unscored_agent if recipe == "distill" else run_agent
    trainer = rlmods.train(model_dir, ROWS, recipe=recipe, agent=agent, **options)
    assert_weights_changed(trainer)
    batch = load_rollouts(trainer.run.folder)
    assert batch["episode_id"].bincount().tolist() == [2] * 6
    log_probs = tiny_policy()(batch.copy())["log_probs"]
    torch.testing.assert_close(log_probs, batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_all_rows_of_an_episode_have_one_advantage_and_are_paired_together(run_agent):
    env = rlmods.envs.AgentEnv(ROWS, agent=run_agent)
    (batch,) = rlmods.collectors.Collector(env, tiny_policy(), group_size=3, max_new_tokens=4)
    rewards = batch["reward"][::2].view(2, 3)
    expected = (rewards - rewards.mean(1, keepdim=True)).flatten().repeat_interleave(2)
    advantage = rlmods.objectives.GroupAdvantage(scale=False)(batch)["advantage"]
    torch.testing.assert_close(advantage, expected[:, None] * batch["action_mask"])
    assert rlmods.objectives.BestWorstPairs()(batch)["episode_id"].unique(return_counts=True)[1].tolist() == [2] * 4


def test_asynchronous_training_and_evaluation_combine_an_agent_with_a_reward(run_agent, model_dir):
    def count_characters(completions):
        return list(map(len, completions))

    options = OPTIONS | {"max_staleness": 1, "eval_dataset": ROWS, "pass_reward": "agent", "pass_threshold": 0}
    trainer = rlmods.train(model_dir, ROWS, agent=run_agent, reward_fn=count_characters, **options)
    assert_weights_changed(trainer)
    metrics = trainer.metrics[-1]
    assert metrics["reward/mean"] == pytest.approx(metrics["rewards/agent"] + metrics["rewards/count_characters"])
    assert (metrics["staleness/max"], metrics["eval/pass@1"], metrics["eval/turns"]) == (1, 1, 3)


@pytest.mark.usefixtures("agent_file")
def test_the_commands_train_a_program_and_evaluate_a_function(model_dir):
    arguments = ["data=rows.jsonl", "max_new_tokens=4"]
    sizes = ["steps=1", "prompts_per_step=1", "group_size=2"]
    main(
        [
            "train",
            f"model={model_dir}",
            f"agent_command={sys.executable} agent.py",
            "output_dir=run",
            *arguments,
            *sizes,
        ]
    )
    batch = load_rollouts("run")
    expected_rewards = [sum(history.completion.encode()) / 1000 for history in batch["history"]]
    assert batch["reward"].tolist() == pytest.approx(expected_rewards)
    torch.testing.assert_close(tiny_policy()(batch.copy())["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["grad_norm"] > 0

    main(["eval", "model=run/model", "agent=agent.py:run_agent", "output_dir=evaluation", *arguments])
    assert load_rollouts("evaluation", "eval-000000")["episode_id"].bincount().tolist() == [2, 2]


@pytest.mark.usefixtures("cluster", "agent_file")
def test_an_environment_worker_records_the_same_episodes(model_dir):
    options = OPTIONS | {"agent": "agent.py:run_agent", "steps": 1, "top_k": 20}
    trainers = [rlmods.train(model_dir, "rows.jsonl", env_workers=count, **options) for count in (1, 0)]
    remote, local = (load_rollouts(trainer.run.folder) for trainer in trainers)
    assert remote["tokens"].tolist() == local["tokens"].tolist() and len(local) == 12
    assert trainers[0].metrics[0]["mismatch"] < 1e-4  # The candidates have reached the learner.
    assert remote["reward"].tolist() == local["reward"].tolist()
