"""A checkpoint can be exported, evaluated, and used as the model of a new run."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from multimodal_checkpoints import save_multimodal_checkpoint
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlmods
from rlmods import InputError, Learner, Run, export_checkpoint
from rlmods.cli import main
from rlmods.objectives import SFTLoss
from rlmods.testing import random_batch, tiny_model, tiny_policy, tiny_tokenizer
from rlmods.training.memory_check import plan_run

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
ROWS = [{"prompt": f"Say {index}:", "completion": f" number {index}"} for index in range(4)]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in ROWS]
LORA = {"lora": {"rank": 2}}


def score_length(completions):
    return [len(set(completion)) / 4 for completion in completions]


RECIPE_OPTIONS = {
    "sft": {"data": ROWS, "batch_size": 4},
    "dpo": {"data": PAIRS, "batch_size": 4},
    "reward_model": {"data": PAIRS, "batch_size": 4},
    "prm": {"data": [{"prompt": "a", "completions": ["b", "c"], "labels": [True, False]}]},
    "ilql": {"data": [row | {"reward": index} for index, row in enumerate(ROWS)], "batch_size": 4},
    "ppo": {"data": ["a", "b"], "reward": score_length, "prompts_per_step": 2, "max_new_tokens": 4},
}


def train_model(model, recipe="sft", output_dir="run", **options):
    defaults = RECIPE_OPTIONS[recipe] | {"steps": 2, "optimizer.lr": 1e-2, "progress": False}
    return rlmods.train(model, recipe=recipe, output_dir=output_dir, **defaults | options)


def get_checkpoint(run_dir="run", step=2):
    return Path(run_dir, "checkpoints", f"step-{step:06d}")


@pytest.fixture(scope="module")
def lora_run(model_dir, tmp_path_factory):
    """A finished LoRA run of one step, and its checkpoint. Tests must not change either."""
    run_dir = tmp_path_factory.mktemp("lora") / "run"
    return train_model(model_dir, output_dir=str(run_dir), steps=1, **LORA), get_checkpoint(run_dir, step=1)


def read_tensors(directory):
    paths = Path(directory).rglob("*.safetensors")
    return {f"{path.relative_to(directory)}:{name}": value for path in paths for name, value in load_file(path).items()}


def assert_same_model(actual_dir, expected_dir, compare_configs=True):
    expected = read_tensors(expected_dir)
    assert expected
    torch.testing.assert_close(read_tensors(actual_dir), expected, atol=0, rtol=0)
    for path in Path(expected_dir).rglob("*") if compare_configs else ():
        actual_path = Path(actual_dir, path.relative_to(expected_dir))
        assert actual_path.exists()
        if path.name in ("config.json", "generation_config.json", "chat_template.jinja", "quantization.json"):
            assert actual_path.read_text() == path.read_text()


def remove_description(checkpoint):
    """Reduce a checkpoint to the files that version 0.1.0 wrote."""
    shutil.rmtree(checkpoint / "learner_policy")
    (checkpoint / "config.yaml").unlink()


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("sft", {}),
        ("sft", {"precision": "bf16", "trainable_layers": 1}),
        ("sft", {"lora": {"rank": 2, "alpha": 16, "targets": ["q_proj"]}, "save_dtype": "bf16"}),
        ("sft", LORA | {"quantization": "nf4"}),
        ("ilql", {"algorithm": {"guidance": 3}}),
        ("ppo", LORA | {"critic": "base"}),
        ("reward_model", LORA | {"seed": 3}),
        ("prm", {}),
    ],
    ids=["full", "top-layers", "lora", "qlora", "ilql", "critic", "classifier-lora", "step-classifier"],
)
@pytest.mark.filterwarnings("error:Cannot verify")
def test_an_export_equals_the_model_that_the_run_saved(recipe, options, model_dir, monkeypatch):
    shutil.copytree(model_dir, "base")
    train_model("base", recipe, **options)
    Path("other").mkdir()
    monkeypatch.chdir("other")  # The run's config has relative paths.
    checkpoint = get_checkpoint("../run")
    main(["export", str(checkpoint), "exported"])
    assert_same_model("exported", "../run/model")
    if "lora" in options:
        main(["export", "../run", "adapter", "merge=false"])
        assert_same_model("adapter", "../run/adapter")
    if "quantization" not in options:
        remove_description(checkpoint)
        export_checkpoint(checkpoint, "legacy", save_dtype=options.get("save_dtype"))
        assert_same_model("legacy", "../run/model")


def test_a_multimodal_checkpoint_is_exported_with_its_vision_tower():
    train_model(save_multimodal_checkpoint("source", "llama4"), steps=1)
    export_checkpoint("run", "exported")
    assert_same_model("exported", "run/model")
    assert read_tensors("exported").keys() == read_tensors("source").keys()


def test_checkpoints_of_format_1_are_exported_and_start_runs():
    export_checkpoint(FIXTURES / "run", "ppo")
    assert_same_model("ppo", FIXTURES / "run/model", compare_configs=False)

    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    export_checkpoint("sharded/run", "unsharded")
    # A resume without further steps writes the checkpoint's weights to model/.
    resumed = rlmods.train(
        "start",
        "sharded/data.jsonl",
        recipe="sft",
        batch_size=2,
        steps=2,
        optimizer={"lr": 0.01, "eps": 1e-4},
        output_dir="sharded/run",
        resume=True,
    )
    assert_same_model("unsharded", "sharded/run/model")
    started = train_model(get_checkpoint("sharded/run"), output_dir="new", steps=1, **{"optimizer.restore_state": True})
    assert get_optimizer_steps(started) == get_optimizer_steps(resumed) + 1 == 3


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "t5"])
def test_a_full_checkpoint_needs_no_other_files(family):
    train_model(tiny_model(family), tokenizer=tiny_tokenizer(), steps=1)
    shutil.move("run/model", "expected")
    shutil.move(get_checkpoint(step=1), "moved")
    shutil.rmtree("run")
    export_checkpoint("moved", "exported")
    assert_same_model("exported", "expected")


def test_a_vision_language_checkpoint_is_exported_with_its_processor(tiny_vlm):
    train_model(tiny_vlm, steps=1)
    export_checkpoint("run", "exported")
    assert_same_model("exported", "run/model")


def test_a_checkpoint_of_a_custom_loop_is_exported():
    learner = Learner(tiny_policy(), SFTLoss(), partial(torch.optim.AdamW, lr=1e-2))
    with Run("run") as run:
        run.log(learner.step(random_batch()))
        run.save(student=learner)
    learner.policy.save_pretrained("expected")
    export_checkpoint("run", "exported")
    assert_same_model("exported", "expected")


def test_a_gym_checkpoint_is_exported():
    rlmods.train(recipe="gym_ppo", total_frames=16, horizon=2, eval_episodes=0, passes=1, output_dir="run")
    export_checkpoint("run", "exported")
    assert_same_model("exported", "run/model")
    with pytest.raises(InputError, match="gym_ppo, not of a language model"):
        train_model(get_checkpoint(step=1), output_dir="new")


def test_the_base_model_is_verified_and_can_move(model_dir):
    shutil.copytree(model_dir, "base")
    train_model("base", **LORA)
    shutil.move("base", "moved")
    with pytest.raises(InputError, match=r"base does not exist.*base="):
        export_checkpoint("run", "exported")
    with pytest.raises(InputError, match="differ from the frozen weights"):
        export_checkpoint("run", "exported", base="run/model")
    assert not Path("exported").exists()
    main(["export", "run", "exported", "base=moved"])
    assert_same_model("exported", "run/model")


def test_invalid_exports_are_rejected(model_dir):
    train_model(model_dir)
    for arguments, cause in [
        (["run/model", "exported"], "neither a checkpoint"),
        (["run", "run/model"], "already exists"),
        (["run", "exported", "merge=false"], "has none"),
        (["run", "exported", "merge=maybe"], "merge must be"),
        (["run", "exported", "save_dtype=int8"], "save_dtype must be"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main(["export", *arguments])
    for name, cause in [
        ("learner.pt", "Cannot read"),
        ("learner_policy/policy.json", "corrupt"),
        ("checkpoint.json", "corrupt"),
    ]:
        path = get_checkpoint() / name
        path.write_bytes(path.read_bytes()[:20])
        with pytest.raises(InputError, match=cause):
            export_checkpoint("run", "exported")


@pytest.mark.parametrize("options", [{}, LORA | {"quantization": "nf4"}], ids=["full", "qlora"])
def test_an_export_scores_what_the_last_evaluation_scored(options, model_dir):
    trainer = train_model(model_dir, eval_data=ROWS, **options)
    export_checkpoint("run", "exported")
    model = AutoModelForCausalLM.from_pretrained("exported")
    batch = trainer.batch  # All four rows.
    labels = batch["tokens"].where(batch["action_mask"], -100)
    loss = model(batch["tokens"], attention_mask=batch["attention_mask"], labels=labels).loss
    assert loss.item() == pytest.approx(trainer.metrics[-1]["eval/loss"], abs=1e-4)
    assert loss < trainer.metrics[0]["eval/loss"] - 0.1


def get_optimizer_steps(trainer):
    state = trainer.learner.optimizer.state_dict()
    return int(state.get("optimizers", [state])[-1]["state"][0]["step"])


@pytest.mark.parametrize("options", [{}, LORA, {"optimizer.name": "adamw_8bit"}], ids=["full", "lora", "8-bit"])
def test_a_new_run_continues_with_the_optimizer_state(options, model_dir):
    """Every step has all rows, so a new run from step 2 must repeat the third step of the original run."""
    options = options | {"optimizer.eps": 1e-3}  # A tiny epsilon would amplify the rounding of another row order.
    train_model(model_dir, steps=3, save_every=1, **options)
    train_model(get_checkpoint(), output_dir="restored", steps=1, **options)
    train_model(get_checkpoint(), output_dir="reset", steps=1, **options | {"optimizer.restore_state": False})
    expected = read_tensors("run/model")
    torch.testing.assert_close(read_tensors("restored/model"), expected, atol=2e-4, rtol=0)
    assert max((value - expected[name]).abs().max() for name, value in read_tensors("reset/model").items()) > 1e-3


def test_a_new_run_has_its_own_options_and_resumes_without_the_checkpoint(model_dir):
    train_model(model_dir, **LORA)
    options = {"optimizer.lr": 1e-3, "optimizer.betas": [0.5, 0.9], "optimizer.warmup_ratio": 0.5, "batch_size": 2}
    trainer = train_model(get_checkpoint(), output_dir="new", **options)
    assert [record["lr"] for record in trainer.metrics] == pytest.approx([5e-4, 1e-3])
    assert trainer.learner.optimizer.param_groups[0]["betas"] == (0.5, 0.9) and trainer.policy.has_adapter
    shutil.rmtree("run")
    assert get_optimizer_steps(train_model(get_checkpoint(), output_dir="new", steps=3, resume=True, **options)) == 5
    export_checkpoint("new", "exported")
    assert_same_model("exported", "new/model")


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        ("dpo", {}, "the recipe differs"),
        ("sft", {"lora": {"rank": 4}}, "the LoRA options differ"),
        ("sft", {"trainable_layers": 1}, "trained other weights"),
        ("sft", {"optimizer.name": "muon"}, "optimizer.name=adamw"),
    ],
    ids=["recipe", "rank", "layers", "optimizer"],
)
def test_an_optimizer_state_that_does_not_apply_is_reset_or_rejected(recipe, options, reason, lora_run, capsys):
    source, checkpoint = lora_run
    options = options | {"steps": 1, "optimizer.lr": 0, "progress": True}
    trainer = train_model(checkpoint, recipe, "new", **options)
    assert reason in capsys.readouterr().err
    batch = random_batch()
    torch.testing.assert_close(trainer.policy.log_probs(batch), source.policy.log_probs(batch), atol=1e-4, rtol=0)
    options |= {"optimizer.restore_state": True}
    if recipe == "dpo":
        assert get_optimizer_steps(train_model(checkpoint, recipe, "required", **options)) == 2
    else:
        with pytest.raises(InputError, match=f"restore_state=true cannot be applied.*{reason}"):
            train_model(checkpoint, recipe, "required", **options)


def test_a_new_run_takes_the_critic_of_the_checkpoint(model_dir):
    train_model(model_dir, "ppo", critic=model_dir)
    checkpoint = get_checkpoint()
    options = {"optimizer.lr": 0, "optimizer.head_lr": 0, "optimizer.restore_state": True, "reference": checkpoint}
    train_model(checkpoint, "ppo", "new", steps=1, **options)
    assert_same_model("new/model", "run/model")


def test_a_resumed_run_ignores_the_export_of_a_failed_start(model_dir):
    train_model(model_dir)
    with pytest.raises(InputError, match="trained other weights"):
        train_model(get_checkpoint(), output_dir="new", trainable_layers=1, **{"optimizer.restore_state": True})
    assert Path("new/initial_models/policy").is_dir()
    for steps in (1, 2):  # Other frozen weights would raise an error.
        trainer = train_model(model_dir, output_dir="new", trainable_layers=1, steps=steps, resume=True)
    assert trainer.policy.model.name_or_path == model_dir


@pytest.mark.parametrize("options", [{}, {"lora": {"rank": 4}}], ids=["same adapter", "merged adapter"])
def test_a_run_that_cannot_fit_is_rejected_before_its_checkpoint_is_exported(options, model_dir, lora_run):
    checkpoint = str(lora_run[1])
    plan, _ = plan_run({"model": checkpoint, "recipe": "sft"} | options)
    assert plan.minimum_bytes == plan_run({"model": model_dir, "recipe": "sft"} | LORA | options)[0].minimum_bytes
    with pytest.raises(InputError, match="optimizer state alone"):
        train_model(checkpoint, output_dir="new", memory_gb=0.99 * plan.minimum_bytes / 1e9, **options)
    assert not Path("new/initial_models").exists()


def test_restore_state_needs_a_checkpoint(model_dir):
    with pytest.raises(InputError, match="model is not a checkpoint"):
        train_model(model_dir, **{"optimizer.restore_state": True})


def test_a_checkpoint_is_evaluated(model_dir):
    Path("reward.py").write_text("def score(completions):\n    return [len(set(text)) for text in completions]\n")
    Path("data.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    options = {"eval_data": "data.jsonl", "eval_reward": "reward.py:score", "max_new_tokens": 8, "eval_samples": 4}
    records = train_model(model_dir, **LORA, **options).metrics
    arguments = ["data=data.jsonl", "reward=reward.py:score", "max_new_tokens=8", "eval_samples=4", "output_dir=eval"]
    main(["eval", f"model={get_checkpoint()}", *arguments])
    score = json.loads(Path("eval/metrics.jsonl").read_text())["eval/reward/mean"]
    assert score == records[-1]["eval/reward/mean"] != records[0]["eval/reward/mean"]
