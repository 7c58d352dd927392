"""The typed `algorithm` section of each recipe, and its compatibility with the configs of version 0.1.0."""

import json
import shutil
import subprocess
import sys
from dataclasses import MISSING, fields
from pathlib import Path

import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

import rlmods
from rlmods import InputError, Recipe
from rlmods.config.plugins import PluginLoader
from rlmods.objectives import GRPOLoss, ILQLLoss
from rlmods.recipes.options import LANGUAGE_OPTIONS, build_config, diff_configs, read_yaml
from rlmods.recipes.registry import RECIPES, build_recipe

RELEASED_CONFIG = Path(__file__).parents[1] / "fixtures/format_1/run/config.yaml"
NEW_OPTION = """
    focal_gamma: float | None = option(None, "The focal exponent.", minimum=0, scopes=(RECIPE_LOSS,))
"""
PROBE_SCRIPT = """
import json, sys
from dataclasses import asdict
from rlmods import InputError
from rlmods.config.scopes import RunTraits
from rlmods.config.validation import check_scopes
from rlmods.recipes.options import build_config, diff_configs, parse_override

def get_error(*arguments):
    try:
        check_scopes(build_config(dict(map(parse_override, arguments))), RunTraits(is_offline=True))
    except InputError as error:
        return str(error)

config = build_config({"recipe": "sft", "algorithm": {"focal_gamma": "2"}})
print(json.dumps({
    "saved": asdict(config)["algorithm"],
    "resume_diff": diff_configs(config, asdict(build_config({"recipe": "sft"}))),
    "valid": get_error("recipe=sft", "algorithm.focal_gamma=2"),
    "below_minimum": get_error("recipe=sft", "algorithm.focal_gamma=-1"),
    "other_recipe": get_error("recipe=dpo", "algorithm.focal_gamma=2"),
    "out_of_scope": get_error("recipe=sft", "algorithm.focal_gamma=2", "loss=plugins.py:loss"),
    "imports_torch": "torch" in sys.modules,
}))
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def test_a_new_recipe_option_needs_only_a_field_in_the_recipes_package():
    shutil.copytree(
        Path(rlmods.__file__).parent, "rlmods", symlinks=True
    )  # Python imports it from the working directory.
    module_path = Path("rlmods/recipes/offline.py")
    class_header = "class SFTConfig(RecipeConfig):"
    module_path.write_text(module_path.read_text().replace(class_header, class_header + NEW_OPTION))

    assert "options of sft:\n  algorithm.focal_gamma" in run_python("-m", "rlmods", "train", "--help")
    assert json.loads(run_python("-c", PROBE_SCRIPT)) == {
        "saved": {"own": {}, "focal_gamma": 2.0},
        "resume_diff": {"algorithm.focal_gamma": [None, 2.0]},
        "valid": None,
        "below_minimum": "algorithm.focal_gamma must be at least 0, not -1.0.",
        "other_recipe": "algorithm.focal_gamma would have no effect, since dpo does not use it.",
        "out_of_scope": "algorithm.focal_gamma would have no effect, since loss= replaces the recipe's loss.",
        "imports_torch": False,
    }


def test_a_section_has_only_the_options_of_its_recipe():
    section = build_config({"recipe": "dpo"}).algorithm
    assert {field.name for field in fields(section)} == {"own", "beta", "loss_type", "label_smoothing"}


def test_a_config_of_version_0_1_loads_and_matches_on_resume():
    legacy_defaults = {name: option.spec.legacy_default for name, option in LANGUAGE_OPTIONS.items()}
    restored = {name: value for name, value in legacy_defaults.items() if value is not MISSING}
    config = build_config(read_yaml(str(RELEASED_CONFIG)) | restored)
    assert isinstance(config.algorithm, RECIPES["ppo"])
    assert diff_configs(config, yaml.safe_load(RELEASED_CONFIG.read_text())) == {}


def test_unset_options_select_the_defaults_of_the_components(monkeypatch):
    monkeypatch.setitem(ILQLLoss.__init__.__kwdefaults__, "expectile", 0.55)
    config = build_config({"recipe": "ilql"})
    assert config.algorithm.build(config).loss.expectile == 0.55


def test_a_custom_recipe_receives_coerced_builtin_options():
    received = {}

    def build_custom_recipe(config, kl_horizon=0, **loss_options):
        received.update(kl_horizon=kl_horizon, **loss_options)
        return Recipe(None, GRPOLoss())

    options = {"recipe": build_custom_recipe, "algorithm": {"kl_horizon": 1e3, "clip_high": "0.5"}}
    build_recipe(build_config(options), options, PluginLoader())
    assert received == {"kl_horizon": 1000, "clip_high": 0.5}
    options["algorithm"] = {"beta": 1}
    with pytest.raises(InputError, match=r"algorithm\.beta would have no effect"):
        build_recipe(build_config(options), options, PluginLoader())


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("steps", 1e6, 1_000_000),
        ("steps", "5", 5),
        ("steps", np.int64(5), 5),
        ("temperature", 1, 1.0),
        ("progress", "false", False),
        ("system_prompt", 7, "7"),
        ("output_dir", Path("run"), "run"),
        ("stop", "END", ["END"]),
        ("stop", ("END", 1), ["END", "1"]),
        ("reward_weights", OmegaConf.create([1, 2]), [1.0, 2.0]),
    ],
)
def test_values_are_coerced_to_the_declared_type(name, value, expected):
    assert repr(getattr(build_config({name: value}), name)) == repr(expected)


@pytest.mark.parametrize("options", [{"steps": 1.5}, {"steps": True}, {"seed": None}, {"reward_weights": ["high"]}])
def test_values_of_another_type_are_rejected(options):
    with pytest.raises(InputError, match="cannot be"):
        build_config(options)
