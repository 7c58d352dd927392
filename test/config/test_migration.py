"""The answers to the option names of TRL and verl, and their tables in docs/migrating.md.

`python test/config/test_migration.py` rewrites those tables.
"""

import ast
import re
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

import pytest

import rlmods
from rlmods import InputError
from rlmods.cli import main
from rlmods.config.migration import describe_equivalent, load_migration_entries
from rlmods.recipes.options import OPTION_TABLE, build_config, parse_override
from rlmods.recipes.registry import RECIPES

PAGE = Path(__file__).parents[2] / "docs/migrating.md"
TABLE = re.compile(r"^\| (TRL|verl) option \|.*\n(?:\|.*\n)+", re.MULTILINE)


def format_table(library):
    rows = [f"| {library} option | rlmods | Differences |", "|---|---|---|"]
    for entry in load_migration_entries():
        if entry.library == library:
            names = ", ".join(f"`{name}`" for name in entry.names)
            recipes = f" (for {', '.join(entry.recipes)})" if entry.recipes else ""
            rows.append(f"| {names}{recipes} | {entry.use or 'No option'} | {entry.note.removesuffix('.')} |")
    return "".join(row.replace("|  |", "| |") + "\n" for row in rows)


def rewrite_tables(text):
    return TABLE.sub(lambda match: format_table(match[1]), text)


def test_the_tables_of_the_manual_are_the_mapping():
    text = PAGE.read_text()
    assert TABLE.findall(text) == ["TRL", "verl"]
    assert text == rewrite_tables(text), "Run `python test/config/test_migration.py`."


def test_each_equivalent_is_a_valid_option_and_no_foreign_name_is():
    for entry in load_migration_entries():
        assert not any(name in OPTION_TABLE for name in entry.names if name != "push_to_hub")
        assert set(entry.recipes) <= set(RECIPES)
        assignments = re.findall(r"`([\w.]+=[^`]+)`", entry.note.replace("TRL's `", ""))
        for text in [*re.findall(r"`([^`]+)`", entry.use), *assignments]:
            if "=" in text:
                build_config(dict([parse_override(text)]) | {"output_dir": "run"} | select_recipe(text))
            else:
                assert text in OPTION_TABLE or text in ("tokenizer", "rlmods.train")


def select_recipe(assignment):
    return {"recipe": "custom.py:build_recipe"} if assignment.startswith("algorithm.") else {}


def list_trl_arguments():
    """Return the fields of TRL's configs and the parameters of two trainers. Importing them would take seconds."""
    root = Path(find_spec("trl").origin).parent
    paths = [*root.glob("trainer/*_config.py"), root / "experimental/cpo/cpo_config.py", root / "scripts/utils.py"]
    paths += [root / "trainer/grpo_trainer.py", root / "trainer/dpo_trainer.py"]
    paths.append(root.parent / "transformers/training_args.py")
    classes = [node for path in paths for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]
    members = [member for node in classes for member in node.body]
    constructors = [member for member in members if isinstance(member, ast.FunctionDef) and member.name == "__init__"]
    field_names = {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    return field_names | {parameter.arg for constructor in constructors for parameter in constructor.args.args}


def test_each_trl_name_is_an_argument_of_the_installed_trl():
    names = {name for entry in load_migration_entries() if entry.library == "TRL" for name in entry.names}
    # The flag of TRL's scripts, and options of earlier versions that published scripts still set.
    assert names - list_trl_arguments() == {"config", "max_prompt_length", "vllm_device", "warmup_ratio"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_beta_is_answered_for_the_recipe(recipe):
    has_beta = "beta" in {field.name for field in fields(RECIPES[recipe])}
    expected = "use algorithm.beta" if has_beta else "reverse KL" if recipe == "distill" else "use kl_coef"
    assert expected in describe_equivalent("beta", recipe)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train grpo num_generations=4 beta=0.04 stpes=1", ["use group_size", "use kl_coef", "Did you mean 'steps'"]),
        (
            "train dpo --learning_rate 1e-6 --beta=0.1 --use-vllm",
            ["no dashes", "optimizer.lr", "algorithm.beta", "vllm"],
        ),
        ("train actor_rollout_ref.rollout.n=4 +data.train_files=[a]", ["use group_size. The default is 8", "use data"]),
        ("train actor_rollout_ref.nccl_timeout=1", ["no direct equivalent"]),
        ("train verl.yaml max_steps=1", ["use data.", "use group_size", "use kl_coef", "reward=file", "use steps"]),
        ("train grpo gradient_accumulation_steps=4", ["use prompts_per_step", "divided by num_generations"]),
        ("train kto gradient_accumulation_steps=4", ["use batch_size"]),
        ("train dataloader_num_workers=4", ["rlmods has no such option"]),
        ("train grpo algorithm.beta=0.04", ["The KL coefficient is kl_coef"]),
        ("train simpo algorithm.gamma=1", ["The target margin is algorithm.margin"]),
        ("train ipo", ["dpo with algorithm.loss_type=ipo"]),
        ("train grpo push_to_hub=True", ["use push_to_hub=namespace/name"]),
        ("train tasks.a.max_completion_length=1", ["In tasks.a, max_completion_length is a TRL option"]),
        ("train -m learning_rate=1e-5,1e-6", ["use optimizer.lr"]),
        ("eval max_completion_length=1 num_generations_eval=2", ["use max_new_tokens", "use eval_samples"]),
    ],
)
def test_the_command_answers_all_foreign_names_in_one_error(command, expected):
    Path("verl.yaml").write_text(
        "data: {train_files: a.parquet}\nactor_rollout_ref: {rollout: {n: 4}}\nalgorithm: {kl_ctrl: {kl_coef: 0.1}}\n"
        "reward: {custom_reward_function: {path: reward.py}}"
    )
    with pytest.raises(SystemExit) as error:
        main(command.split())
    assert [text for text in expected if text not in str(error.value)] == []


def test_train_answers_all_foreign_names_in_one_error_and_quotes_no_value():
    with pytest.raises(InputError, match=r"(?s)train_dataset .* data.*TRLReward.*use kl_coef.*'hub_token'") as error:
        rlmods.train("model", train_dataset=["a"], reward_funcs=[len], beta=0.04, hub_token="madeup")
    assert "madeup" not in str(error.value)


def test_the_target_modules_of_a_peft_config_can_be_a_set():
    assert build_config({"lora": {"rank": 4, "targets": {"v_proj", "q_proj"}}}).lora.targets == ["q_proj", "v_proj"]


def test_a_dict_of_columns_is_not_a_section_of_verl():
    assert build_config({"data": {"prompt": ["a"], "seed": [1]}}).data == "<dict>"


if __name__ == "__main__":
    PAGE.write_text(rewrite_tables(PAGE.read_text()))
