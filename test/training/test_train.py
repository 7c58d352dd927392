"""`rlmods.train` with GRPO and its variants."""

import json
import random
from dataclasses import fields
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlmods
from rlmods import InputError, Learner, Recipe, TransformersWrapper
from rlmods.collectors import Collector, ReplayBuffer
from rlmods.envs import ChatEnv, Reward, RewardError, Transform
from rlmods.learners import usage
from rlmods.objectives import GroupAdvantage, GRPOLoss, TokenLoss
from rlmods.recipes.policy_gradient import DAPOConfig, ReinforcePlusPlusConfig
from rlmods.testing import random_batch, tiny_model, tiny_policy, tiny_tokenizer

PROMPTS = [f"Say {word}" for word in "abcdefgh"]
SMALL_RUN = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "progress": False}


def score_letters(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


@pytest.fixture
def train(model_dir):
    def run_training(model=model_dir, dataset=PROMPTS, **options):
        return rlmods.train(
            model, dataset, **{"reward_fn": score_letters, "optimizer": {"lr": 1e-2}, **SMALL_RUN, **options}
        )

    return run_training


def drop_timings(metrics):
    return [
        {name: value for name, value in record.items() if not name.startswith(("time/", "perf/"))} for record in metrics
    ]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": recipe} for recipe in ("grpo", "dr_grpo", "rloo", "gspo", "cispo", "reinforce_pp")),
        {"recipe": "dapo", "algorithm": {"overlong_penalty": 0.05}},  # A higher one favours empty completions.
        {"recipe": "reinforce_pp", "algorithm": {"baseline": True}, "kl_coef": 0.001},
        {"kl_coef": 0.01, "entropy_coef": 0.001, "minibatch_size": 16, "passes": 2, "temperature": 0.8, "top_p": 0.99},
        {"precision": "bf16", "algorithm": {"correction": "icepop"}, "gradient_checkpointing": True},
        {"lora": {"rank": 8, "targets": ["lm_head", "down_proj"]}, "algorithm": {"correction": "truncated_is"}},
    ],
    ids=str,
)
def test_the_evaluation_reward_increases(train, options):
    def stop_when_learned(trainer, record):
        if record["rewards/score_letters"] > trainer.metrics[0]["eval/reward/mean"] + 0.4:
            trainer.stop()

    sizes = {"steps": 20, "prompts_per_step": 4, "group_size": 8, "eval_samples": 32}
    outputs = {"save_every": 0, "save_rollouts": False, "callbacks": [stop_when_learned]}
    metrics = train(eval_dataset=["Say y", "Say z"], **sizes, **outputs, **options).metrics
    assert metrics[-1]["eval/reward/mean"] > metrics[0]["eval/reward/mean"] + 0.25
    assert fmean(record["mismatch"] for record in metrics[1:]) < (0.05 if "precision" in options else 1e-4)


def test_train_equals_a_manual_training_loop(train, model_dir):
    policy = TransformersWrapper.from_pretrained(model_dir)
    collector = Collector(
        ChatEnv(PROMPTS, [Reward(score_letters)]),
        policy,
        **{name: value for name, value in SMALL_RUN.items() if name != "progress"},
    )
    advantage = GroupAdvantage()
    buffer = ReplayBuffer(batch_size=4)
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-2, weight_decay=0, fused=True))
    for batch in collector:
        buffer.extend(advantage(learner.score(batch)))
        for minibatch in buffer.drain():
            learner.step(minibatch)
        collector.update_weights(learner)
    torch.testing.assert_close(train(minibatch_size=4).policy.state_dict(), policy.state_dict(), atol=0, rtol=0)


def test_the_run_directory_contains_metrics_config_rollouts_and_model(train):
    trainer = train(
        output_dir="run", kl_coef=0.1, eval_dataset=PROMPTS[:2], eval_samples=2, eval_every=1, lora={"rank": 2}
    )
    records = [json.loads(text) for text in Path("run/metrics.jsonl").read_text().splitlines()]
    assert records == trainer.metrics and [record["step"] for record in records] == [0, 1, 2]
    names = (
        "loss reward/mean reward/std rewards/score_letters entropy kl ppo_kl clip_ratio truncated grad_norm mismatch"
    )
    assert {*names.split(), "time/step", "eval/pass@2", "eval/reward/mean"} <= records[1].keys()
    assert yaml.safe_load(Path("run/config.yaml").read_text())["lora"]["rank"] == 2
    assert (rlmods.load_batch("run/rollouts/step-000002.jsonl")["advantage"] == trainer.batch["advantage"]).all()
    saved = TransformersWrapper(
        AutoModelForCausalLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")
    )
    torch.testing.assert_close(saved(random_batch())["log_probs"], trainer.policy(random_batch())["log_probs"])


def test_performance_metrics_and_the_kernel_record(train, monkeypatch):
    monkeypatch.setattr(usage, "measure_peak_flops", lambda device, dtype: 1e9)
    trainer = train(output_dir="run", dataset=["Hi"], prompts_per_step=1, cache_gb=1000 * 256e-9, entropy_coef=0.1)
    record = trainer.metrics[-1]
    rows = [row["tokens"][row["attention_mask"]].tolist() for row in trainer.batch]
    token_count = len({tuple(row[:end]) for row in rows for end in range(1, len(row))})
    weight_count = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64) + 259 * 32
    assert record["perf/mfu"] == pytest.approx(6 * weight_count * token_count / 1e9 / record["time/update"])
    assert record["perf/sampled_tokens_per_second"] == record["tokens_sampled"] / record["time/sample"]
    prompt_length = len(rows[0]) - int(trainer.batch["action_mask"][0].sum())
    assert prompt_length < 1000 * record["perf/cache_usage"] <= prompt_length + 4 * 6
    assert record["perf/preemptions"] == 0 and 0.1 < record["perf/peak_memory_gb"] < 20
    kernels = json.loads(Path("run/kernels.json").read_text())
    assert kernels.items() >= {"path": "tree", "decode_attention": "torch", "decode_step": "eager"}.items()


def test_generate_takes_text_chats_and_transformers_arguments(train):
    trainer = train(system_prompt="Be brief.")
    greedy = trainer.generate("Hi", temperature=0)
    assert greedy and greedy == trainer.generate([{"role": "user", "content": "Hi"}], do_sample=False)
    assert trainer.generate(["Hi", "Hi"], temperature=0) == [greedy] * 2
    assert len(set(trainer.generate(["Hi"] * 8, min_new_tokens=6))) > 1
    trainer.config.top_k = 1
    assert trainer.generate("Hi", use_cache=True) == greedy
    assert trainer.generate(input_ids=torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize("checkpoint_step", [3, 4])
@pytest.mark.parametrize("options", [{}, {"recipe": "dapo", "lora": {"rank": 2}, "kl_coef": 0.1, "minibatch_size": 4}])
def test_a_resumed_run_equals_an_uninterrupted_run(train, checkpoint_step, options):
    def score_with_noise(completions):
        return [value + random.random() for value in score_letters(completions)]

    def raise_after_checkpoint(trainer, metrics):
        if metrics["step"] == checkpoint_step + 1:
            trainer.config.save_every = 0  # Like SIGKILL, this prevents a final checkpoint.
            raise RuntimeError("killed")

    options = {
        **options,
        "steps": 6,
        "reward_fn": score_with_noise,
        "save_every": checkpoint_step,
        "eval_dataset": ["x"],
        "eval_every": 2,
    }
    options["optimizer"] = {"lr": 1e-2, "schedule": "cosine", "warmup_steps": 2}
    uninterrupted = train(output_dir="uninterrupted", **options)
    with pytest.raises(RuntimeError, match="killed"):
        train(output_dir="interrupted", callbacks=[raise_after_checkpoint], **options)
    resumed = train(output_dir="interrupted", resume=True, **options)
    torch.testing.assert_close(resumed.policy.state_dict(), uninterrupted.policy.state_dict(), atol=0, rtol=0)
    assert drop_timings(resumed.metrics) == drop_timings(uninterrupted.metrics)
    assert sorted(read_files("interrupted/rollouts").values()) == sorted(read_files("uninterrupted/rollouts").values())


def test_a_failing_reward_loses_no_finished_step(train):
    calls = iter(range(99))
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        train(
            reward_fn=lambda completions: 1 / (next(calls) - 7) and score_letters(completions),
            steps=5,
            output_dir="run",
        )
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000003"]
    resumed = train(steps=5, output_dir="run", resume=True)
    torch.testing.assert_close(resumed.policy.state_dict(), train(steps=5).policy.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "already holds"),
        ({"resume": True, "optimizer": {"lr": 1.0}}, r"optimizer\.lr=0\.01, not 1\.0"),
        ({"resume": True, "recipe": "rloo"}, "recipe=grpo"),
        ({"resume": True, "dataset": PROMPTS[1:]}, "not the data"),
        ({"resume": True, "steps": 1}, "already at step 2"),
    ],
)
def test_a_rejected_run_does_not_modify_an_existing_run(train, options, cause):
    train(output_dir="run")
    before = read_files("run")
    with pytest.raises(InputError, match=cause):
        train(output_dir="run", **options)
    assert read_files("run") == before


def test_default_output_dirs_differ_and_a_failed_start_creates_none(train):
    with pytest.raises(InputError, match="over the limit"):
        train(max_prompt_tokens=5)
    assert train().run.folder != train().run.folder and len(list(Path("runs").iterdir())) == 2


def test_custom_components_replace_those_of_the_recipe(train):
    class Bonus(Transform):
        def on_end(self, episode):
            episode["rewards", "bonus"] = 1.0

    def reward_best_row(batch):
        return batch.set("advantage", batch["action_mask"] * (batch["reward"] == batch["reward"].max())[:, None])

    trainer = train(
        tiny_policy(),
        None,
        env=ChatEnv(PROMPTS),
        transforms=[Bonus()],
        reward_fn=[score_letters, Reward(lambda lengths: lengths, name="size")],
        reward_weights=[2, 0],
        advantage=reward_best_row,
        loss=GRPOLoss() + TokenLoss(torch.neg, name="nll"),
        callbacks=[lambda trainer, metrics: trainer.stop()],
        eval_dataset=["x"],
        eval_reward=lambda prompts: [7],
    )
    initial_record, record = trainer.metrics
    assert record["reward/mean"] == pytest.approx(2 * record["rewards/score_letters"]) and record["rewards/bonus"] == 1
    assert record["loss/nll"] > 0 and initial_record["eval/reward/mean"] == 7 and trainer.batch["advantage"].max() == 1


def test_a_custom_recipe_trains_a_loaded_model_without_data():
    def build_custom_recipe(config, clip_high=0.5):
        return Recipe(GroupAdvantage(), clip_high * GRPOLoss())

    options = {"tokenizer": tiny_tokenizer(None), "algorithm": {"clip_high": 0}, **SMALL_RUN, "steps": 5}
    with pytest.warns(UserWarning, match="no training signal"):
        trainer = rlmods.train(tiny_model("gpt2"), reward_fn=score_letters, recipe=build_custom_recipe, **options)
    assert trainer.batch["action_mask"][:, 1].all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_new_token": 5}, "Did you mean 'max_new_tokens'"),
        ({"learning_rate": 1}, r"TRL option: use optimizer\.lr"),
        ({"optimizer": {"lr": "fast"}}, r"optimizer\.lr cannot be 'fast'"),
        ({"recipe": "grppo"}, "Did you mean 'grpo'"),
        ({"group_size": 1}, "at least 2"),
        ({"temperature": 0}, "temperature must be at least"),
        ({"kl_coef": float("inf")}, "finite"),
        ({"steps": "${seed.x}"}, "steps cannot be"),
        ({"top_p": 2}, "top_p"),
        ({"minibatch_size": 6}, "multiple of 4"),
        ({"reward_fn": None}, "needs a reward"),
        ({"reward_fn": "maths"}, "Did you mean 'math'"),
        ({"reward_fn": "math"}, "needs the column 'answer'"),
        ({"reward_weights": [1, 2]}, "2 reward_weights for 1"),
        ({"algorithm": {"max_refills": 2}}, "grpo does not use it"),
        ({"algorithm": {"kl_estimator": "k2"}}, "no KL term"),
        ({"loss": GRPOLoss(), "kl_coef": 0.1}, "kl_coef would have no effect"),
        ({"eval_every": 2}, "no eval_data"),
        ({"lora": {"alpha": 2}}, r"lora\.rank is unset"),
        ({"device": "tpu"}, "Cannot use the device"),
        ({"resume": True}, "needs the output_dir"),
    ],
)
def test_invalid_options_are_rejected_before_the_model_loads(train, options, cause):
    with pytest.raises(InputError, match=cause):
        train("./no-such-model", **options)


def test_a_reference_with_another_vocabulary_is_rejected(train, smol_tokenizer):
    with pytest.raises(InputError, match="another vocabulary"):
        train(reference=TransformersWrapper(tiny_model(), smol_tokenizer), kl_coef=0.1)


def test_every_algorithm_option_changes_the_run(train):
    settings = {
        **{"clip_low": 0.01, "clip_high": 0.01, "dual_clip": 1.29, "reducer": "constant_length", "kl_estimator": "k2"},
        **{"correction": "icepop", "drop_truncated": True, "baseline": True, "gamma": 0.5, "max_refills": 0},
        **{"overlong_buffer": 6, "overlong_penalty": 3.0, "score_centering": True},
    }
    names = {field.name for field in (*fields(DAPOConfig), *fields(ReinforcePlusPlusConfig))}
    assert settings.keys() == names - {"own"}  # test_objectives.py covers the other recipes.

    def score_first_prompts(prompts, completions):
        return score_letters(completions) if prompts[0] < "Say c" else [None] * 4

    def run_recipe(recipe, **algorithm):
        options = {"steps": 1, "passes": 3, "kl_coef": 0.1, "stop": list("0123456789"), "precision": "bf16"}
        options |= {"save_every": 0, "save_rollouts": False}
        trainer = train(
            recipe=recipe, algorithm=algorithm, reward_fn=score_first_prompts, prompts_per_step=8, **options
        )
        return drop_timings(trainer.metrics)

    baseline_metrics = {recipe: run_recipe(recipe) for recipe in ("dapo", "reinforce_pp")}
    for name, value in settings.items():
        recipe = "reinforce_pp" if name in ("baseline", "gamma") else "dapo"
        assert run_recipe(recipe, **{name: value}) != baseline_metrics[recipe], name
