"""`rlmods.train`, which builds a config and dispatches to the builder of its recipe."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlmods.config.options import Options
from rlmods.recipes.gym import GymConfig
from rlmods.recipes.options import build_run_config, flatten_options
from rlmods.runs.loggers import split_loggers
from rlmods.utils.errors import InputError
from rlmods.utils.system_exit import convert_system_exit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rlmods.data.sources import DataSource
    from rlmods.recipes.recipe import Recipe
    from rlmods.runs.loggers import LoggerSpec
    from rlmods.training.language_trainer import LanguageTrainer
    from rlmods.training.model_builder import ModelSource
    from rlmods.training.trainer import Trainer


def train(
    model: ModelSource | None = None,
    dataset: DataSource | None = None,
    *,
    reward_fn: object = None,
    eval_dataset: DataSource | None = None,
    recipe: str | Callable[..., Recipe] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **options: Any,
) -> Any:
    """Train a model.

    Args:
        model: A Hub name, a model directory, a loaded model or a wrapper. `gym_ppo` takes none.
        dataset: As for `load_rows`: paths, a Hub name, a `datasets.Dataset` or rows. If None, prompts are empty.
        reward_fn: A function, a `Reward`, a built-in name, a classifier's name, a URL, or a list of those.
        eval_dataset: The evaluation data, in the same forms as `dataset`.
        recipe: A name, or a function from the config to a `Recipe`. Default: "grpo" with a reward, otherwise "ilql".
        tokenizer: The tokenizer of a model that was not loaded from the Hub or a directory.
        options: The options that `rlmods train --help` lists. Sections are dicts: `optimizer={"lr": 1e-5}`.

    Returns:
        The trainer, with `metrics`, `policy` and `run`. That of a language model also has `generate` and
        `save_pretrained`.
    """
    arguments = {"model": model, "data": dataset, "reward": reward_fn, "eval_data": eval_dataset, "recipe": recipe}
    for name, value in arguments.items():
        if value is not None and options.setdefault(name, value) is not value:
            raise InputError(f"{name} is given twice, as an option and as an argument of train().")
    with convert_system_exit():
        return _run_recipe(flatten_options(options), tokenizer, options.get("logger"))


def _run_recipe(
    options: Options, tokenizer: PreTrainedTokenizerBase | None, logger: LoggerSpec
) -> LanguageTrainer | Trainer[GymConfig]:
    """The builders import torch, so they are imported after the option names and types are checked."""
    logger_names, _ = split_loggers(logger)
    config = build_run_config({**options, "logger": logger_names})
    if isinstance(config, GymConfig):
        if tokenizer is not None:
            raise InputError("gym_ppo does not use a tokenizer.")
        from rlmods.training.control import train_control

        return train_control(config, options, logger)
    from rlmods.training.builder import train_language_model

    return train_language_model(config, options, tokenizer, logger)
