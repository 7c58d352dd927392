"""The recipes other than the GRPO variants, through `train` and the command."""

import json
import math
import random
import re
from dataclasses import fields
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

import rlmods
from rlmods import ClassifierWrapper, InputError, TransformersWrapper
from rlmods.cli import main
from rlmods.envs import ModelReward
from rlmods.recipes import registry
from rlmods.recipes.policy_gradient import ClippedRatioConfig
from rlmods.testing import random_batch, tiny_model, tiny_policy, tiny_tokenizer

SAMPLING_OPTIONS = {"prompts_per_step": 8, "group_size": 4, "max_new_tokens": 6}
PAIR_RECIPES = ["dpo", "orpo", "simpo", "reward_model"]
RECIPES = ["sft", "kto", *PAIR_RECIPES, "prm", "ilql", "ppo", "online_dpo", "distill"]


def score_letters(completions):
    return [sum(map(str.islower, filter(str.isascii, text))) / 6 for text in completions]


def generate_rows(recipe, count=64, seed=0):
    """Generate rows in the format of `recipe`. Letters are preferred to digits."""
    rng = random.Random(seed)

    def sample_text(is_preferred):
        return "".join(rng.choices("abcd" if is_preferred else "0123", k=rng.randint(4, 6)))

    def sample_row():
        prompt = f"Say {rng.choice('wxyz')}"
        labels = [rng.random() < 0.5 for _ in range(3)]
        if recipe == "kto":
            return {"prompt": prompt, "completion": sample_text(labels[0]), "label": labels[0]}
        if recipe in PAIR_RECIPES:
            return {"prompt": prompt, "chosen": sample_text(True), "rejected": sample_text(False)}
        return {"prompt": prompt} | {
            "sft": {"completion": sample_text(True)},
            "prm": {"completions": [*map(sample_text, labels)], "labels": labels},
            "ilql": {"completion": sample_text(labels[0]), "reward": float(labels[0])},
        }.get(recipe, {})

    return [sample_row() for _ in range(count)]


@pytest.fixture(scope="module")
def model_dirs(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, model in {
        "llama": tiny_model(),
        "t5": tiny_model("t5"),
        "teacher": tiny_model("gpt2", initializer_range=0.4),
    }.items():
        model.save_pretrained(root / name)
        tiny_tokenizer(None).save_pretrained(root / name)
    return {directory.name: str(directory) for directory in root.iterdir()}


@pytest.fixture
def train(model_dirs):
    def run_training(recipe, model="llama", dataset=None, **options):
        online = SAMPLING_OPTIONS | (
            {"teacher": model_dirs["teacher"]} if recipe == "distill" else {"reward_fn": score_letters}
        )
        settings = ({} if registry.RECIPES[recipe].form else online) | {
            "steps": 2,
            "progress": False,
        }
        options = settings | options | {"optimizer": {"lr": 1e-2} | options.get("optimizer", {})}
        model = model_dirs.get(model, model) if isinstance(model, str) else model
        return rlmods.train(model, generate_rows(recipe) if dataset is None else dataset, recipe=recipe, **options)

    return run_training


def drop_timings(trainer):
    return [
        {name: value for name, value in record.items() if not name.startswith(("time/", "perf/"))}
        for record in trainer.metrics
    ]


LORA = {"lora": {"rank": 8}}
GUIDED = {"eval_reward": score_letters, "max_new_tokens": 6}


@pytest.mark.parametrize(
    ("recipe", "options", "metric", "min_change"),
    [
        *(("sft", overrides, "loss", -1) for overrides in ({}, LORA, {"model": "t5"}, {"optimizer": {"name": "muon"}})),
        ("sft", {"trainable_layers": 1, "precision": "bf16"}, "loss", -2),
        *(("dpo", overrides, "accuracy", 0.45) for overrides in ({}, LORA, {"algorithm": {"loss_type": "ipo"}})),
        ("kto", {"steps": 10}, "accuracy", 0.45),
        ("kto", {"steps": 10, "dataset": generate_rows("dpo"), **LORA}, "accuracy", 0.45),
        ("orpo", {"steps": 10}, "loss", -1),
        *(
            (recipe, {"steps": 10} | overrides, "margin", margin)
            for recipe, overrides, margin in (("orpo", LORA, 0.02), ("simpo", {}, 1))
        ),
        *((recipe, {"steps": 8, "passes": 2}, "reward/mean", 0.25) for recipe in ("sapo", "shift_mask")),
        ("dpo", {"algorithm": {"label_smoothing": 0.1}}, "loss", -0.3),
        *((recipe, overrides, "loss", -0.4) for recipe in ("reward_model", "prm") for overrides in ({}, LORA)),
        *(
            ("ilql", GUIDED | {"algorithm": {"guidance": 4}, "steps": 50} | overrides, "reward/mean", 0.3)
            for overrides in ({}, {"model": "t5"})
        ),
        ("ilql", LORA, "loss", -1),
        *(("ppo", overrides, "reward/mean", 0.25) for overrides in ({"kl_coef": 0.001}, {"model": "t5", "kl_coef": 0})),
        ("ppo", {"critic": tiny_model("gpt2"), "kl_coef": 0.001, "trainable_layers": 1}, "reward/mean", 0.25),
        ("grpo", {"model": "t5"}, "reward/mean", 0.25),
        ("online_dpo", {"group_size": 8}, "reward/mean", 0.25),
        *(("distill", {"algorithm": {"exact": exact}}, "kl", -0.5) for exact in (False, True)),
    ],
    ids=lambda value: re.sub(r"\n| at 0x\w+", "", str(value))[:70],
)
def test_the_evaluation_metric_improves(train, recipe, options, metric, min_change):
    options = {"steps": 15, "eval_dataset": generate_rows(recipe, 32, seed=1), "save_every": 0} | options
    metrics = train(recipe, **options).metrics
    assert (metrics[-1][f"eval/{metric}"] - metrics[0][f"eval/{metric}"]) / min_change >= 1
    assert all(record.get("mismatch", 0) < 1e-3 for record in metrics)


def test_ilql_guidance_improves_samples_and_is_restored_on_load(train):
    trainer = train("ilql", steps=40, output_dir="run", algorithm={"guidance": 4})
    guided = TransformersWrapper.from_pretrained("run/model")
    unguided = TransformersWrapper(trainer.policy.model, trainer.policy.tokenizer)
    letter_counts = [
        sum(
            history.completion[:1].isalpha()
            for history in policy.generate("Say x", samples=100, max_new_tokens=2, seed=0)["history"]
        )
        for policy in (unguided, guided, trainer.policy)
    ]
    assert letter_counts[0] + 20 < letter_counts[1] == letter_counts[2]


@pytest.mark.parametrize("recipe", RECIPES)
def test_results_do_not_depend_on_micro_batches(train, recipe):
    options = {"batch_size" if registry.RECIPES[recipe].form else "prompts_per_step": 4, "save_every": 0}
    options["steps"] = 2 if recipe == "kto" else 1  # Its baseline is 0 until the policy has changed.
    expected, actual = (drop_timings(train(recipe, micro_batch_tokens=size, **options))[-1] for size in (10_000, 20))
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        *((recipe, {}) for recipe in RECIPES),
        ("ppo", {"algorithm": {"kl_target": 0.01, "kl_horizon": 50}, "lora": {"rank": 2}, "critic": "teacher"}),
        ("dpo", {"optimizer": {"name": "muon", "warmup_steps": 6}}),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_uninterrupted_run(train, model_dirs, recipe, options):
    options = options | ({"critic": model_dirs["teacher"]} if "critic" in options else {})
    options |= {"batch_size" if registry.RECIPES[recipe].form else "prompts_per_step": 3}  # An epoch has 3 steps.
    options |= {"dataset": generate_rows(recipe, 9), "eval_dataset": generate_rows(recipe, 3), "eval_every": 2}
    run_training = partial(train, recipe, **options)
    expected = run_training(steps=4, save_every=0)
    run_training(steps=2, output_dir="run")
    resumed = run_training(steps=4, output_dir="run", resume=True)
    torch.testing.assert_close(resumed.policy.state_dict(), expected.policy.state_dict(), atol=0, rtol=0)
    assert drop_timings(resumed) == drop_timings(expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_command_trains_an_adapter_that_merges_into_the_runs_model(model_dirs, recipe):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in generate_rows(recipe, 8)))
    ClassifierWrapper.from_pretrained(model_dirs["llama"]).save_pretrained("scorer")
    sampling_arguments = ["max_new_tokens=4", "prompts_per_step=2"]
    recipe_arguments = {
        "ppo": ["reward=scorer", "critic=scorer", *sampling_arguments],
        "online_dpo": ["reward=scorer", *sampling_arguments],
    }
    recipe_arguments["distill"] = [f"teacher={model_dirs['teacher']}", *sampling_arguments]
    arguments = [
        "data=data.jsonl",
        "lora.rank=2",
        "optimizer.lr=0.01",
        "steps=2",
        "output_dir=run",
        *recipe_arguments.get(recipe, []),
    ]
    main(["train", recipe, f"model={model_dirs['llama']}", *arguments])
    main(["merge", "run", "merged"])
    wrapper_class = ClassifierWrapper if recipe in ("reward_model", "prm") else TransformersWrapper
    merged, saved, initial = (
        wrapper_class.from_pretrained(name) for name in ("merged", "run/model", model_dirs["llama"])
    )
    torch.testing.assert_close(merged.state_dict(), saved.state_dict())
    assert not merged.has_adapter and Path("merged/critic/heads").exists() == (recipe == "ppo")
    assert not torch.equal(
        merged.model.model.layers[1].mlp.up_proj.weight, initial.model.model.layers[1].mlp.up_proj.weight
    )
    with pytest.raises(SystemExit, match="already exists"):
        main(["merge", "run", "merged"])


def test_reward_models_are_ordinary_transformers_models(train):
    trained = train("reward_model", output_dir="pairs").policy
    texts = ["Q\n\nabc", "Question\n\n0123"]
    tokenizer = AutoTokenizer.from_pretrained("pairs/model")
    model = AutoModelForSequenceClassification.from_pretrained("pairs/model")
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    for source in trained, "pairs/model":
        scores = ModelReward(source).score(prompts=["Q", "Question"], completions=["abc", "0123"])
        assert scores == pytest.approx(expected, abs=1e-5)
    train("prm", output_dir="steps")
    assert AutoModelForTokenClassification.from_pretrained("steps/model").config.num_labels == 2


def test_dpo_starts_at_log_2_and_scores_the_reference_once(train):
    model = tiny_model("gpt2", resid_pdrop=0.5).train()
    grad_modes = []
    policy = TransformersWrapper(model, tiny_tokenizer())
    model.register_forward_pre_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
    trainer = train("dpo", policy, generate_rows("dpo", 8), steps=None, epochs=3)
    assert trainer.metrics[0]["loss"] == pytest.approx(math.log(2)) and grad_modes == [False, True, True, True]


@pytest.mark.parametrize(
    ("recipe", "algorithm", "scoring_pass_count"),
    [("orpo", {}, 0), ("simpo", {}, 0), ("kto", {"kl_baseline": False}, 1), ("kto", {}, 3)],
)
def test_a_step_on_pairs_runs_only_the_passes_that_its_loss_needs(train, recipe, algorithm, scoring_pass_count):
    policy = tiny_policy()
    policy(random_batch())  # The first call probes the model.
    passes = []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: passes.append((torch.is_grad_enabled(), inputs[0].numel())))
    rows = [{"prompt": letter * 40, "chosen": "a", "rejected": "0"} for letter in "xy"]
    train(recipe, policy, rows, steps=1, algorithm=algorithm)
    assert [has_gradient for has_gradient, _ in passes] == [False] * scoring_pass_count + [True]
    assert all(token_count < 4 * 40 for _, token_count in passes)  # The rows of a pair share their prompt.


def test_gdpo_learns_a_reward_that_a_noisy_one_would_drown(train):
    def score_noise(completions):
        return [1000 * random.Random(text).random() for text in completions]

    options = {"reward_fn": [score_letters, score_noise], "reward_weights": [1, 0.2], "steps": 15, "save_every": 0}
    metrics = train("gdpo", **options).metrics
    assert metrics[-1]["rewards/score_letters"] > metrics[0]["rewards/score_letters"] + 0.25


def test_frozen_layers_do_not_change(train):
    initial = tiny_model().state_dict()
    trained = train("ppo", trainable_layers=1).policy.model.state_dict()
    changed_modules = {
        ".".join(name.split(".")[:3]) for name in initial if not torch.equal(initial[name], trained[name])
    }
    assert changed_modules == {"model.layers.1", "model.norm.weight", "lm_head.weight"}


def test_muon_updates_the_weight_matrices_of_the_layers(train):
    trainer = train("ilql", optimizer={"name": "muon"})
    muon, adam = trainer.learner.optimizer.optimizers
    names = {weight: name for name, weight in trainer.policy.named_parameters()}
    assert {names[weight] for weight in muon.state} == {
        name for name in names.values() if name.endswith("_proj.weight")
    }
    assert len(muon.state) + len(adam.state) == len(names)
    assert [group["lr"] for group in adam.param_groups] == [1e-2, 1e-3]


def test_a_stream_is_evaluated_at_its_end(train):
    stream = Dataset.from_list(generate_rows("sft", 40)).to_iterable_dataset()
    trainer = train("sft", dataset=stream, steps=None, eval_dataset=generate_rows("sft", 4), output_dir="run")
    assert [("eval/loss" in record, record["step"]) for record in trainer.metrics] == [(1, 0), (0, 1), (0, 2), (1, 3)]
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1]) == trainer.metrics[-1]


def test_a_step_with_only_tied_pairs_does_not_update_the_policy(train):
    with pytest.warns(UserWarning, match="no training signal"):
        trainer = train("online_dpo", reward_fn=lambda completions: [1] * len(completions), steps=5)
    assert trainer.metrics[-1]["pairs/dropped"] == 8 and trainer.learner.version == 0


@pytest.mark.filterwarnings("ignore:No token is left")
def test_a_run_with_no_reward_at_all_stops_with_a_checkpoint(train):
    with pytest.raises(InputError, match="missing for 5 steps"):
        train("ppo", reward_fn=lambda completions: [None] * len(completions), steps=9, output_dir="run")
    assert Path("run/checkpoints/step-000005").exists()


def test_an_adapter_and_a_full_model_cannot_share_a_directory(train):
    trainer = train("sft", lora={"rank": 2}, output_dir="run")
    for directory, merge in ("run/adapter", True), ("run/model", False):
        with pytest.raises(InputError, match="Choose another directory"):
            trainer.save_pretrained(directory, merge)


def test_a_base_model_takes_a_chat_template(train, model_dir):
    train("sft", chat_template=model_dir, output_dir="run")
    assert AutoTokenizer.from_pretrained("run/model").chat_template == tiny_tokenizer().chat_template
    Path("other.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    with pytest.raises(InputError, match="does not end an assistant message with a special token"):
        train("sft", chat_template="other.jinja")


def test_the_minimal_call_trains_ilql(model_dirs):
    trainer = rlmods.train(model_dirs["llama"], dataset=[("dolphins", "geese"), (1.0, 100.0)], progress=False)
    assert trainer.config.recipe == "ilql" and len(trainer.metrics) == 100
    assert isinstance(trainer.generate("Q: Who rules the world? A:"), str)
    trainer.save_pretrained("out")
    torch.testing.assert_close(
        TransformersWrapper.from_pretrained("out")(random_batch())["log_probs"],
        trainer.policy(random_batch())["log_probs"],
    )


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        ("sft", {"group_size": 2}, "group_size would have no effect"),
        ("sft", {"reference": "x"}, "has no reference"),
        ("sft", {"dataset": [{"messages": [{"role": "user", "content": "Q"}]}]}, "row 1: .*no assistant turn"),
        ("dpo", {"algorithm": {"loss_type": "ipo", "label_smoothing": 0.1}}, "0 for loss_type='ipo'"),
        ("kto", {"batch_size": 1}, "batch_size must be at least 2"),
        ("kto", {"dataset": generate_rows("sft", 1)}, "row 1: .*no column 'label'"),
        ("orpo", {"reference": "x"}, "has no reference"),
        ("simpo", {"algorithm": {"beta": 0}}, "beta must be above 0"),
        ("sapo", {"algorithm": {"clip_high": 0.3}}, "sapo does not use it"),
        ("shift_mask", {"algorithm": {"correction": "icepop"}}, "takes no correction"),
        ("dpo", {"critic": "x"}, "has no critic"),
        ("reward_model", {"temperature": 0.5}, "generates no text"),
        ("ppo", {"batch_size": 4}, "batch_size would have no effect"),
        ("ppo", {"kl_coef": 0, "algorithm": {"kl_target": 1}}, "kl_coef above 0"),
        ("ppo", {"reward_options": {"timeout": 1}}, "no reward model or server"),
        ("ppo", {"teacher": "x"}, "has no teacher"),
        ("online_dpo", {"group_size": 1}, "at least 2"),
        ("online_dpo", {"kl_coef": 0.1}, r"algorithm\.beta"),
        ("distill", {"teacher": None}, "needs a teacher"),
    ],
)
def test_invalid_options_and_data_are_rejected_before_the_model_loads(train, recipe, options, cause):
    with pytest.raises(InputError, match=cause):
        train(recipe, "./no-such-model", **options)


@pytest.mark.parametrize("exact", [False, True])
def test_a_teacher_with_another_vocabulary_is_rejected(train, smol_tokenizer, exact):
    with pytest.raises(InputError, match="teacher has another vocabulary"):
        train("distill", teacher=TransformersWrapper(tiny_policy().model, smol_tokenizer), algorithm={"exact": exact})


SETTINGS = {
    "ppo": {"gamma": 0.5, "lam": 0.5, "kl_target": 1e-3, "value_coef": 5, "value_clip": 0},
    "dpo": {"beta": 1, "loss_type": "ipo", "label_smoothing": 0.2},
    "online_dpo": {"beta": 1, "loss_type": "ipo", "label_smoothing": 0.2},
    "kto": {"beta": 1, "desirable_weight": 2, "undesirable_weight": 2, "kl_baseline": False},
    "orpo": {"beta": 1},
    "simpo": {"beta": 1, "margin": 2, "label_smoothing": 0.2},
    "sapo": {"tau_positive": 5, "tau_negative": 5},
    "shift_mask": {"max_shift": 1e-4},
    "reward_model": {"margin": 1, "centre_coef": 1},
    "prm": {"last_step_only": True},
    "ilql": {
        **{"gamma": 0.5, "expectile": 0.9, "cql_coef": 1, "awac_coef": 2, "awac_beta": 1},
        **{"target_rate": 1, "target_every": 1, "guidance": 9, "guidance_top_k": 1},
    },
    "distill": {"exact": True},
}


@pytest.mark.parametrize("recipe", SETTINGS)
def test_every_algorithm_option_changes_the_run(train, recipe):
    options = {"steps": 8, "eval_dataset": ["Say x"], "eval_samples": 8, **GUIDED} if recipe == "ilql" else {}
    options |= {"steps": 1, "passes": 2} if recipe in ("sapo", "shift_mask") else {}
    options |= {"batch_size" if registry.RECIPES[recipe].form else "prompts_per_step": 4, "save_every": 0}
    baseline_metrics = drop_timings(train(recipe, **options))
    for name, value in SETTINGS[recipe].items():
        assert drop_timings(train(recipe, algorithm={name: value}, **options)) != baseline_metrics, name
    names = {field.name for field in fields(registry.RECIPES[recipe])}
    policy_loss_names = {field.name for field in fields(ClippedRatioConfig)}  # test_train.py covers these.
    assert names - policy_loss_names - {"kl_horizon"} == SETTINGS[recipe].keys()
