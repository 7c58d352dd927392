"""`rlmods plan`, and the check that a run makes before it loads weights."""

import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import combinations, islice

import psutil
import torch

from rlmods.config.fields import get_option_value, set_option_value
from rlmods.config.options import Options
from rlmods.config.plugins import PluginLoader
from rlmods.config.schema import Config
from rlmods.config.sections import LoraConfig
from rlmods.kernels.device_memory import get_memory_limit
from rlmods.models.base import ModelWrapper
from rlmods.models.device_defaults import get_default_device, get_default_precision
from rlmods.recipes.options import build_run_config, flatten_options
from rlmods.recipes.recipe import Recipe
from rlmods.recipes.registry import build_recipe
from rlmods.training.checkpoint_models import find_config_sources
from rlmods.training.memory_options import check_memory_options
from rlmods.training.memory_plan import Hardware, MemoryPlan, MemoryPlanner
from rlmods.training.model_builder import ModelSources, resolve_device
from rlmods.utils.errors import InputError

_CUDA_CONTEXT_BYTES = 5 * 10**8
_MAX_SUGGESTIONS = 3

type Changes = Mapping[str, object]
"""New values of options, by dotted name."""


def check_memory(config: Config, models: ModelSources, recipe: Recipe) -> None:
    """Raise `InputError` if the run's weights, gradients and optimizer state cannot fit. Warn if its peak may not."""
    if config.uses_ray and not config.memory_gb:  # This process does not know the workers' devices.
        return
    hardware = detect_hardware(config, models)
    planner = MemoryPlanner(models, recipe)
    if planner.create_plan(replace(config, lora=LoraConfig()), hardware).fits:  # It bounds LoRA, and is faster.
        return
    plan = planner.create_plan(config, hardware)
    if plan.fits:
        return
    swap_bytes = psutil.swap_memory().total if hardware.device_type == "cpu" and not config.memory_gb else 0
    remedies = " ".join(_describe_remedies(planner, config, hardware))
    capacity = f"{_format_gb(hardware.memory_bytes)} GB are available on {hardware.device_type}"
    if plan.minimum_bytes > hardware.memory_bytes + swap_bytes:
        raise InputError(
            f"This run needs {_format_gb(plan.minimum_bytes)} GB for its weights, gradients and optimizer state "
            f"alone, but {capacity}. {remedies} `rlmods plan` shows the details."
        )
    warnings.warn(
        f"This run may need {_format_gb(plan.peak_bytes)} GB with {_describe_rows(plan)}, but {capacity}. {remedies}",
        stacklevel=1,
    )


def check_checkpoint_memory(config: Config, models: ModelSources, recipe: Recipe) -> None:
    """Raise the errors of `check_memory` before the checkpoints in `models` are exported, which loads their weights."""
    models, config = find_config_sources(models, config)
    with warnings.catch_warnings(action="ignore"):  # The check of the exports issues them.
        check_memory(config, models, recipe)


def plan_run(options: Options) -> tuple[MemoryPlan, list[str]]:
    """Return the plan for the options of `train`, and its report. Only `model` is required, and no data is read."""
    options = flatten_options(options)
    config = build_run_config(options)
    if not isinstance(config, Config):
        raise InputError(f"{config.recipe} trains no language model, so it has no memory plan.")
    if config.model is None:
        raise InputError("model is required: model=<Hub name or directory>.")
    recipe = build_recipe(config, options, PluginLoader())
    models, config = find_config_sources(ModelSources.from_options(options), config)
    hardware = detect_hardware(config, models)
    check_memory_options(config, models.policy, hardware.device_type)
    planner = MemoryPlanner(models, recipe)
    plan = planner.create_plan(config, hardware)
    return plan, [*_format_plan(plan, config), *([] if plan.fits else _describe_remedies(planner, config, hardware))]


def detect_hardware(config: Config, models: ModelSources) -> Hardware:
    """Describe the learner's device. With `memory_gb`, it may be a GPU of another machine, which has bf16."""
    # The controller of a Ray cluster often has no GPU.
    expects_gpu = config.device.startswith("cuda") if config.device else config.uses_ray and config.memory_gb
    if isinstance(wrapper := models.policy, ModelWrapper):
        device, precision = wrapper.model.device, wrapper.precision
    elif expects_gpu and not torch.cuda.is_available():
        if not config.memory_gb:
            raise InputError("This machine has no GPU. To plan for one, set memory_gb to its memory.")
        return Hardware("cuda", config.precision or "bf16", int(config.memory_gb * 1e9))
    else:
        device = resolve_device(config.device) if config.device else get_default_device()
        precision = config.precision or get_default_precision(device.type)
    memory_bytes = get_memory_limit(device)
    if device.type == "cuda":
        memory_bytes = min(memory_bytes, torch.cuda.get_device_properties(device).total_memory - _CUDA_CONTEXT_BYTES)
    return Hardware(device.type, precision, int(config.memory_gb * 1e9) if config.memory_gb else memory_bytes)


def _describe_remedies(planner: MemoryPlanner, config: Config, hardware: Hardware) -> list[str]:
    remedies = [
        f"With {' '.join(f'{name}={_format_value(value)}' for name, value in changes.items())}, "
        f"it would need {_format_gb(plan.peak_bytes)} GB."
        for changes, plan in islice(_find_remedies(planner, config, hardware), _MAX_SUGGESTIONS)
    ]
    return remedies or ["No memory option is sufficient. Use shorter rows, a smaller model, or more workers."]


def _find_remedies(planner: MemoryPlanner, config: Config, hardware: Hardware) -> Iterator[tuple[Changes, MemoryPlan]]:
    """Yield the minimal sets of changes with which the run fits, those with the fewest first."""
    candidates = [
        item for item in _list_candidates(planner, config, hardware) if get_option_value(config, item[0]) != item[1]
    ]
    found: list[set[tuple[str, object]]] = []
    for count in range(1, len(candidates) + 1):
        for items in combinations(candidates, count):
            changes = dict(items)
            if len(changes) < count or any(previous <= set(items) for previous in found):
                continue
            variant = deepcopy(config)
            for name, value in changes.items():
                set_option_value(variant, name, value)
            if variant.quantization and not planner.get_trained_shapes(variant)[0].has_adapter:
                continue
            plan = planner.create_plan(variant, hardware._replace(precision=variant.precision or hardware.precision))
            if plan.fits:
                found.append(set(items))
                yield changes, plan


def _list_candidates(planner: MemoryPlanner, config: Config, hardware: Hardware) -> Iterator[tuple[str, object]]:
    """Yield the values of options that may save memory in this run, those that affect its results least first."""
    is_gpu = hardware.device_type == "cuda"
    shape = planner.get_trained_shapes(config)[0]
    yield "micro_batch_tokens", None
    if config.workers <= 1 and config.optimizer.name == "adamw":
        yield "optimizer.name", "adamw_8bit"
    if isinstance(planner.models.policy, ModelWrapper):
        return
    if config.gradient_checkpointing is False:
        yield "gradient_checkpointing", True
    if is_gpu and config.gradient_checkpointing is not False:
        yield "offload_activations", True
    if "sampling" in (plan := planner.create_plan(config, hardware)).phases:
        cache_bytes = plan.phases["sampling"]["KV cache"] / 4
        yield "cache_gb", max(round(cache_bytes / 1e9, 1), 0.1)
    if is_gpu and hardware.precision == "fp32":
        yield "precision", "fp16" if torch.cuda.is_available() and get_default_precision("cuda") == "fp32" else "bf16"
    if not shape.has_adapter and max(config.parallel.tensor, config.parallel.expert) == 1:
        yield "lora.rank", 16
    base_shape = planner.get_trained_shapes(replace(config, lora=LoraConfig()))[0]
    if base_shape.targets_without_experts and not (base_shape.has_adapter or config.lora.targets):
        yield "lora.targets", base_shape.targets_without_experts
    if not (config.vllm.get("merge_lora") is False or shape.stored_quantization):
        yield from (("quantization", "int8"), ("quantization", "nf4"))


def _format_plan(plan: MemoryPlan, config: Config) -> list[str]:
    device_type, precision, memory_bytes = plan.hardware
    device = f"each of {config.workers} workers" if config.workers > 1 else device_type
    names = dict.fromkeys(name for phase in plan.phases.values() for name, size in phase.items() if size)
    table = {"GB": list(plan.phases)}
    for name in names:
        table[name] = [_format_gb(phase[name]) if phase.get(name) else "-" for phase in plan.phases.values()]
    table["total"] = [_format_gb(sum(phase.values())) for phase in plan.phases.values()]
    checkpointing = "with" if plan.micro_batch.is_checkpointed else "without"
    verdict = "fits" if plan.fits else "does not fit"
    return [
        f"Calculated memory of {config.recipe} on {device} in {precision}, with {_describe_rows(plan)}:",
        "",
        *(f"{name:<22}{''.join(f'{cell:>11}' for cell in cells)}" for name, cells in table.items()),
        "",
        f"A micro-batch has up to {plan.micro_batch.token_count:,} tokens, {checkpointing} gradient checkpointing.",
        f"The peak of {_format_gb(plan.peak_bytes)} GB {verdict} in {_format_gb(memory_bytes)} GB.",
    ]


def _describe_rows(plan: MemoryPlan) -> str:
    group_count, group_size, prompt_tokens, completion_tokens = plan.rows
    lengths = f"{prompt_tokens:,} + {completion_tokens:,}" if prompt_tokens else f"{completion_tokens:,}"
    return f"{group_count * group_size:,} rows of {lengths} tokens"


def _format_gb(size: float) -> str:
    return f"{size / 1e9:.2f}" if size >= 10**7 else f"{size / 1e9:.2g}"


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(value)}]"
    return "null" if value is None else str(value).lower()
