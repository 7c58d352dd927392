"""The checks of a language model config. They run once, before any data or model is loaded."""

from dataclasses import asdict

import torch

from rlmods.collectors.collector import check_no_cutoffs
from rlmods.config.options import Options
from rlmods.config.schema import Config
from rlmods.config.scopes import RunTraits, has_training_reward
from rlmods.config.task_validation import check_tasks
from rlmods.core.sampler import Sampling
from rlmods.distributed.mesh import Parallel
from rlmods.distributed.process_group import get_launcher_rank
from rlmods.learners.parallel import LORA_PARALLELISM_ERROR
from rlmods.models.base import ModelWrapper
from rlmods.models.external_kernels import check_kernels
from rlmods.recipes.recipe import Recipe, get_input_keys
from rlmods.recipes.registry import RECIPES
from rlmods.training.evaluators import get_sampling_options
from rlmods.utils.errors import InputError


def validate_training_config(config: Config, options: Options, recipe: Recipe) -> None:
    """Raise `InputError` if an option is missing, would be ignored, or conflicts with another."""
    _check_required_options(config, recipe)
    traits = RunTraits(
        is_offline=bool(recipe.form),
        needs_reward=recipe.needs_reward,
        input_keys=frozenset(get_input_keys(recipe.select, recipe.advantage, recipe.loss)),
        is_builtin_recipe=config.recipe in RECIPES,
        has_recipe_transforms=bool(recipe.transforms),
        is_model_wrapped=isinstance(options.get("model"), ModelWrapper),
    )
    check_tasks(config, traits)
    _check_sampler(config)
    _check_optimizer(config)
    if not recipe.form:
        _check_batch_sizes(config, recipe)
    _check_placement(config)
    _check_kernels(config)


def validate_evaluation_config(config: Config) -> None:
    """Check the config of `rlmods eval` as `validate_training_config` does for training."""
    has_task = (config.data or config.env) and has_training_reward(config)
    if not (config.model and (has_task or config.tasks or config.eval_data)):
        raise InputError("Evaluation needs model=, and either data= with reward=, or env=, or tasks.")
    check_tasks(config, RunTraits(is_training=False))
    _check_sampler(config)


def check_constant_schedule(schedule: str) -> None:
    """Raise `InputError` unless `schedule` works without the total number of steps."""
    if schedule != "constant":
        raise InputError(f"optimizer.schedule={schedule} needs steps, since the length of a stream is unknown.")


def _check_required_options(config: Config, recipe: Recipe) -> None:
    if config.model is None:
        raise InputError("model is required: model=<Hub name or directory>.")
    if recipe.form and config.data is None:
        raise InputError(f"{config.recipe} needs data: data=<file or Hub name>.")
    if not recipe.form and recipe.needs_reward and not (config.tasks or has_training_reward(config)):
        raise InputError("Training needs a reward: reward=math or reward=file.py:function, or reward_fn= in Python.")


def _check_sampler(config: Config) -> None:
    Sampling(**get_sampling_options(config))  # The constructor validates the values.
    if config.uses_ray and config.device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray assigns each worker's device, so device must be cpu or cuda, not {config.device!r}.")


def _check_optimizer(config: Config) -> None:
    betas = config.optimizer.betas
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"optimizer.betas must be two numbers in [0, 1), not {betas}.")
    config.optimizer.count_warmup_steps(config.steps if config.streaming else 1)  # It raises for invalid options.
    if config.streaming and config.steps is None:
        check_constant_schedule(config.optimizer.schedule)


def _check_batch_sizes(config: Config, recipe: Recipe) -> None:
    if config.group_size == 1 and "group_id" in get_input_keys(recipe.select, recipe.advantage):
        raise InputError(f"{config.recipe} compares the completions of a prompt, so group_size must be at least 2.")
    rows_per_group = recipe.count_selected_rows(config.group_size)
    if config.minibatch_size and config.minibatch_size % rows_per_group:
        raise InputError(
            f"minibatch_size={config.minibatch_size} must be a multiple of {rows_per_group}, "
            "so that the completions of a prompt are in the same minibatch."
        )


def _check_placement(config: Config) -> None:
    if get_launcher_rank() is not None:
        raise InputError("train() runs as a single controller. Start it without torchrun, and set workers= instead.")
    if config.sampler == "vllm" and not config.replay_candidates:
        check_no_cutoffs(config.top_k, config.top_p)
    if config.workers:
        Parallel(**asdict(config.parallel)).check(config.workers)
    if config.share_devices and config.max_staleness:
        raise InputError(
            "With share_devices=true, sampling and training cannot overlap, "
            f"so max_staleness must be 0, not {config.max_staleness}."
        )
    if config.lora.rank and max(config.parallel.tensor, config.parallel.expert) > 1:
        raise InputError(LORA_PARALLELISM_ERROR)


def _check_kernels(config: Config) -> None:
    if config.kernels and (config.device == "cpu" or not (config.workers or torch.cuda.is_available())):
        raise InputError(f"kernels={config.kernels} needs a GPU.")
    check_kernels(config.kernels)
    if config.precision == "fp32" and any(name.startswith("flash") for name in config.kernels):
        raise InputError("FlashAttention needs precision=bf16, not fp32.")
