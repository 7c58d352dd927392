"""`rlmods train --help`."""

import re
from pathlib import Path

import pytest

from rlmods.cli import main
from rlmods.cli.help_text import list_recipe_options
from rlmods.config.fields import list_options
from rlmods.config.scopes import SCOPED_KEYS
from rlmods.recipes.options import GYM_OPTIONS, LANGUAGE_OPTIONS, build_config
from rlmods.recipes.recipe import get_input_keys
from rlmods.recipes.registry import RECIPES


@pytest.fixture
def read_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def read(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(["train", *arguments, "--help"])
        return capsys.readouterr().out

    return read


def list_shown_options(text):
    return set(re.findall(r"^  ([a-z][\w.]*)", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("recipe", "shown", "omitted"),
    [
        ("grpo", "group_size kl_coef algorithm.clip_low sampler vllm", "batch_size teacher critic algorithm.beta"),
        ("ppo", "critic optimizer.head_lr algorithm.lam", "algorithm.kl_estimator teacher"),
        ("shift_mask", "algorithm.max_shift", "algorithm.correction algorithm.clip_low"),
        ("distill", "teacher algorithm.exact", "kl_coef reference advantage"),
        ("sft", "batch_size eval_reward", "group_size reward reference vllm agent_concurrency algorithm.own"),
        ("dpo", "reference algorithm.beta", "kl_coef tools"),
        ("reward_model", "algorithm.margin max_tokens", "temperature eval_samples log_samples_every"),
        ("gym_ppo", " ".join(GYM_OPTIONS), "model lora.rank"),
    ],
)
def test_the_help_of_a_recipe_has_only_its_options(read_help, recipe, shown, omitted):
    names = list_shown_options(read_help(recipe))
    assert set(shown.split()) <= names and not names & set(omitted.split())


def test_the_help_is_grouped_fits_the_terminal_and_has_the_recipes_defaults(read_help):
    text = read_help("ppo")
    assert "\n\nsampling:\n  max_new_tokens=256 " in text and "  prompts_per_step=64 " in text
    assert max(map(len, text.splitlines())) <= 80
    Path("run.yaml").write_text("recipe: ppo")
    assert read_help("run.yaml") == read_help("recipe=ppo") == read_help("-m", "ppo", "steps=1,2") == text


def test_an_offline_recipe_lists_its_training_options_before_those_of_generation(read_help):
    text = read_help("kto")
    assert text.index("  algorithm.beta") < text.index("sampling, for eval_reward:") < text.index("  temperature=")


@pytest.mark.parametrize("arguments", [[], ["custom.py:build_recipe"]])
def test_without_a_builtin_recipe_the_help_has_all_recipes_and_options(read_help, arguments):
    assert list_shown_options(read_help(*arguments)) >= {*LANGUAGE_OPTIONS, *RECIPES}


def test_the_help_of_a_misspelled_recipe_is_an_error():
    with pytest.raises(SystemExit, match="Did you mean 'grpo'"):
        main(["train", "grppo", "--help"])


@pytest.mark.parametrize("name", RECIPES)
def test_the_traits_that_a_recipe_declares_for_the_help_are_those_of_its_components(name):
    config = build_config({"recipe": name, "teacher": "teacher", "kl_coef": 0.1, "entropy_coef": 0.1})
    section = config.algorithm
    recipe = section.build(config)
    input_keys = SCOPED_KEYS & set(get_input_keys(recipe.select, recipe.advantage, recipe.loss))
    if not recipe.form:  # The reference of an online recipe is always an option.
        input_keys = input_keys - {"ref_log_probs"} | (section.input_keys & {"ref_log_probs"})
    assert (section.input_keys, section.needs_reward, section.form) == (input_keys, recipe.needs_reward, recipe.form)
    assert set(list_recipe_options(name)) < set(list_options(config))
