"""The built-in recipes by name, and the construction of a built-in or custom recipe from a config."""

from collections.abc import Callable
from dataclasses import fields, make_dataclass, replace
from inspect import signature

from rlmods.config.fields import Option, create_field, list_options
from rlmods.config.options import Options
from rlmods.config.plugins import PluginLoader
from rlmods.config.schema import Config
from rlmods.config.scopes import RECIPE_ADVANTAGE, RECIPE_LOSS, RECIPE_LOSS_IF_OFFLINE
from rlmods.config.sections import AlgorithmConfig
from rlmods.config.validation import check_default, create_unused_option_error
from rlmods.recipes import offline, online, policy_gradient, preference
from rlmods.recipes.base import RecipeConfig, drop_unset
from rlmods.recipes.gym import GYM_RECIPE, GymConfig
from rlmods.recipes.recipe import Recipe, get_input_keys
from rlmods.utils.errors import InputError, suggest_closest_name

RECIPES: dict[str, type[RecipeConfig]] = {
    "grpo": policy_gradient.GRPOConfig,
    "dr_grpo": policy_gradient.DrGRPOConfig,
    "rloo": policy_gradient.RLOOConfig,
    "dapo": policy_gradient.DAPOConfig,
    "gspo": policy_gradient.GSPOConfig,
    "cispo": policy_gradient.CISPOConfig,
    "sapo": policy_gradient.SAPOConfig,
    "gdpo": policy_gradient.GDPOConfig,
    "shift_mask": policy_gradient.ShiftMaskConfig,
    "reinforce_pp": policy_gradient.ReinforcePlusPlusConfig,
    "ppo": policy_gradient.PPOConfig,
    "online_dpo": online.OnlineDPOConfig,
    "distill": online.DistillConfig,
    "sft": offline.SFTConfig,
    "dpo": offline.DPOConfig,
    "kto": preference.KTOConfig,
    "orpo": preference.ORPOConfig,
    "simpo": preference.SimPOConfig,
    "reward_model": offline.RewardModelConfig,
    "prm": offline.ProcessRewardModelConfig,
    "ilql": offline.ILQLConfig,
}
"""The language model recipes."""
RECIPE_SUMMARIES = {name: section.summary for name, section in RECIPES.items()} | {GYM_RECIPE: GymConfig.summary}


def _create_custom_section() -> type[AlgorithmConfig]:
    """Create the `algorithm` section of custom recipes, which may take any option of a built-in recipe."""
    options: dict[str, Option] = {}
    for section in RECIPES.values():
        for name, option in list_options(section()).items():
            options.setdefault(name, option)
    del options["own"]
    custom_fields = []
    for name, option in options.items():
        # Any other scope describes the components of one built-in recipe.
        scopes = [
            scope for scope in option.spec.scopes if scope in (RECIPE_LOSS, RECIPE_LOSS_IF_OFFLINE, RECIPE_ADVANTAGE)
        ]
        custom_fields.append((name, option.annotation, create_field(None, replace(option.spec, scopes=tuple(scopes)))))
    return make_dataclass("CustomRecipeConfig", custom_fields, bases=(AlgorithmConfig,), module=__name__)


CustomRecipeConfig = _create_custom_section()


def build_recipe(config: Config, options: Options, plugins: PluginLoader) -> Recipe:
    """Build the recipe of `config`, with the `advantage` and the `loss` in `options` in place of its own."""
    if isinstance(config.algorithm, RecipeConfig):
        recipe = _build_builtin_recipe(config, config.algorithm)
    else:
        recipe = _build_custom_recipe(config, plugins.load_component(options["recipe"]))
    replacements = drop_unset(**{role: plugins.load_component(options.get(role)) for role in ("advantage", "loss")})
    components = {"select": recipe.select, "advantage": recipe.advantage, "loss": recipe.loss}
    remaining = [component for role, component in components.items() if role not in replacements]
    if replacements and config.kl_coef and "ref_log_probs" not in get_input_keys(*remaining):
        check_default(config, "kl_coef", "it configures a component that advantage= or loss= replaces")
        config.kl_coef = 0.0  # The saved config must not show the default of the replaced component.
    return replace(recipe, **replacements)


def _build_builtin_recipe(config: Config, section: RecipeConfig) -> Recipe:
    if section.own:
        raise _create_argument_error(config, next(iter(section.own)), [field.name for field in fields(section)])
    for name, reason in section.unused_options.items():
        check_default(config, name, reason)
    return section.build(config)


def _build_custom_recipe(config: Config, recipe_function: Callable[..., object]) -> Recipe:
    """Call `recipe_function` with the `algorithm` options that are set as keyword arguments."""
    parameters = signature(recipe_function).parameters
    accepted_names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        accepted_names |= {field.name for field in fields(policy_gradient.ClippedRatioConfig)}
    declared_values = vars(config.algorithm)
    arguments = drop_unset(**declared_values | {"own": None})
    for name in arguments:
        if name not in accepted_names:
            raise create_unused_option_error(f"algorithm.{name}", f"{config.recipe} does not use it")
    for name in config.algorithm.own:
        if name not in accepted_names or name in declared_values:
            raise _create_argument_error(config, name, list(accepted_names))
    recipe = recipe_function(config, **arguments, **config.algorithm.own)
    if not isinstance(recipe, Recipe):
        raise InputError(f"The recipe {config.recipe} must return an rlmods.Recipe, not {recipe!r:.100}.")
    return recipe


def _create_argument_error(config: Config, name: str, parameter_names: list[str]) -> InputError:
    hint = suggest_closest_name(name, set(parameter_names) - {name, "own"})
    return InputError(f"algorithm.own.{name} is not a custom argument of the recipe {config.recipe}.{hint}")
