"""Construction of a run's sampler and learner, in this process or on Ray."""

import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import rlmods
from rlmods.config.schema import Config
from rlmods.config.sections import OptimizerConfig
from rlmods.core.protocols import LanguagePolicy, LearnerProtocol
from rlmods.core.sampler import Sampler
from rlmods.inference.vllm.wrapper import VLLMWrapper
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.kernels.device_memory import limit_memory
from rlmods.learners import optimizers
from rlmods.learners.learner import Learner
from rlmods.learners.shard_loading import supports_lazy_loading
from rlmods.models.base import ModelWrapper
from rlmods.models.device_defaults import get_default_precision
from rlmods.recipes.recipe import Recipe, get_input_keys
from rlmods.training.memory_check import check_memory
from rlmods.training.memory_options import check_memory_options, check_quantized_placement, find_quantization
from rlmods.training.model_builder import (
    ModelSources,
    build_models,
    build_sampler,
    is_name_or_path,
    prepare_tokenizer,
    resolve_device,
)
from rlmods.utils.errors import InputError
from rlmods.weight_sync.colocation import Colocation, get_colocated_vllm_options

if TYPE_CHECKING:
    from rlmods.cluster.learner import RayLearner

_OPTIMIZERS = {"adamw": optimizers.adamw, "adamw_8bit": optimizers.adamw_8bit, "muon": optimizers.muon}
_worker_limits = ExitStack()
"""In a learner worker, the memory limit, which lasts as long as the process."""


def check_cluster(config: Config, needs_sampler: bool, needs_learner: bool = True) -> None:
    """Check that the devices of the run exist. On GPUs, the sampler and the learner have their own unless colocated."""
    if not config.uses_ray:
        resolve_device(config.device)
        return
    from rlmods.cluster.actors import check_resources

    device_type = _get_device_type(config)
    sampler_devices = (config.replicas or 1) * config.replica_devices if needs_sampler else 0
    if config.share_devices and config.workers and config.workers != sampler_devices:
        raise InputError(
            f"With share_devices=true, the {config.workers} workers must be "
            f"as many as the sampler's {sampler_devices} devices."
        )
    if device_type == "cuda" and needs_learner and not config.workers:
        raise InputError("Ray could assign the learner's GPU to a replica. Set workers=1 to run the learner on Ray.")
    if device_type == "cuda" and not config.share_devices:
        device_count = config.workers + sampler_devices
    else:
        device_count = max(config.workers, sampler_devices)
    check_resources(device_count, device_type, "This run")
    if config.progress:
        print(
            f"Starting on Ray: {config.workers} learner workers and {sampler_devices} sampler devices.", file=sys.stderr
        )


def build_sampler_and_learner(
    config: Config,
    models: ModelSources,
    recipe: Recipe,
    run_dir: Path,
    exit_stack: ExitStack,
    *,
    needs_sampler: bool,
    cache_reference: bool,
) -> tuple[Sampler | LanguagePolicy, LearnerProtocol]:
    """Return the sampler and the learner. Without a separate sampler, the first is the learner's policy."""
    check_memory_options(config, models.policy, _get_device_type(config))
    check_memory(config, models, recipe)
    if config.memory_gb and not config.uses_ray:
        exit_stack.enter_context(limit_memory(_get_local_device(config, models), int(config.memory_gb * 1e9)))
    sampler = build_separate_sampler(config, models, recipe, exit_stack) if needs_sampler else None
    if sampler is not None:
        Colocation(sampler, config.share_devices).discard_sampler()
    learner: LearnerProtocol
    if config.workers:
        learner = ray_learner = exit_stack.enter_context(
            _build_ray_learner(config, models, recipe, sampler, cache_reference)
        )
        ray_learner.check_shared(run_dir)
    else:
        policy, reference = build_models(models, config, recipe)
        arguments = _get_learner_arguments(config, recipe, cache_reference)
        learner = Learner(policy, recipe.loss, _build_optimizer(config.optimizer), reference=reference, **arguments)
    assert isinstance(learner.policy, LanguagePolicy)
    return sampler or learner.policy, learner


def build_separate_sampler(
    config: Config, models: ModelSources, recipe: Recipe | None, exit_stack: ExitStack
) -> Sampler | None:
    """Start vLLM or replicas on Ray. Return None if the policy samples in this process."""
    check_quantized_placement(config, models.policy, is_training=recipe is not None)
    if config.sampler == "vllm":
        return _start_vllm(config, models, exit_stack)
    if not config.uses_ray:
        return None
    build_replica = partial(build_sampler, models, config, recipe.heads if recipe else None)
    replicas = rlmods.Replicas(lambda _: build_replica(), config.replicas or 1, **_get_replica_arguments(config))
    return exit_stack.enter_context(replicas)


def _get_device_type(config: Config) -> str:
    if not config.uses_ray:
        return resolve_device(config.device).type
    from rlmods.cluster.actors import resolve_device_type

    return resolve_device_type(config.device)


def _get_local_device(config: Config, models: ModelSources) -> torch.device:
    return models.policy.model.device if isinstance(models.policy, ModelWrapper) else resolve_device(config.device)


def _get_replica_arguments(config: Config) -> dict[str, Any]:
    return {"routing": config.routing, "device": config.device, "timeout": config.timeout}


def _start_vllm(config: Config, models: ModelSources, exit_stack: ExitStack) -> Sampler:
    model = models.policy
    if not is_name_or_path(model):
        raise InputError("With sampler=vllm, model must be a Hub name or a directory, since vLLM loads it itself.")
    arguments: dict[str, Any] = {
        "tokenizer": prepare_tokenizer(model, models.tokenizer, config),
        "precision": "fp8" if config.fp8 else config.precision,
        "num_devices": config.replica_devices,
        "lora_rank": config.lora.rank,
        "cache_gb": config.cache_gb,
        "seed": config.seed,
    }
    if config.share_devices:
        arguments |= get_colocated_vllm_options(_get_device_type(config) == "cuda")
    arguments |= config.vllm
    if find_quantization(config, model):  # Each sync then sends the dequantized base with the adapter merged in.
        arguments["merge_lora"] = True
    if config.uses_ray:
        arguments = _get_replica_arguments(config) | arguments
        return exit_stack.enter_context(rlmods.AsyncVLLM.from_pretrained(model, config.replicas or 1, **arguments))
    if resolve_device(config.device) != resolve_device(None):
        raise InputError(
            f"vLLM uses the first visible GPU, not device={config.device}. Set CUDA_VISIBLE_DEVICES instead."
        )
    return exit_stack.enter_context(VLLMWrapper(model, **arguments))


def _build_optimizer(config: OptimizerConfig) -> optimizers.OptimizerFactory:
    build = partial(
        _OPTIMIZERS[config.name],
        lr=config.lr,
        head_lr=config.head_lr,
        betas=tuple(config.betas),
        eps=config.eps,
        weight_decay=config.weight_decay,
    )
    return optimizers.OptimizerFactory(build)


def _get_learner_arguments(config: Config, recipe: Recipe, cache_reference: bool) -> dict[str, Any]:
    return {
        "cache_reference": cache_reference,
        "max_grad_norm": config.optimizer.max_grad_norm,
        "micro_batch_tokens": config.micro_batch_tokens,
        "score_keys": get_input_keys(recipe.advantage),
        "offload_optimizer": config.offload_optimizer,
    }


def _build_ray_learner(
    config: Config, models: ModelSources, recipe: Recipe, sampler: Sampler | None, cache_reference: bool
) -> RayLearner:
    device_type = _get_device_type(config)
    arguments = _get_learner_arguments(config, recipe, cache_reference)
    if config.share_devices:
        arguments["beside"] = sampler
    sources = [
        source for source in (models.policy, models.reference, models.teacher, models.critic) if source is not None
    ]
    picklable_recipe = replace(recipe, transforms=(), keep=None)  # Building the models needs neither.
    return rlmods.RayLearner(
        partial(_build_worker_models, models, config, picklable_recipe, device_type),
        recipe.loss,
        _build_optimizer(config.optimizer),
        workers=config.workers,
        parallel=rlmods.Parallel(**asdict(config.parallel)),
        device=device_type,
        seed=config.seed,
        timeout=config.timeout,
        lazy_loading=not config.quantization and all(map(supports_lazy_loading, sources)),
        **arguments,
    )


def _build_worker_models(
    models: ModelSources, config: Config, recipe: Recipe, device_type: str
) -> tuple[ModelWrapper, TransformersWrapper | None]:
    """Load the models. Unless a worker holds them in full, that is on the host, since a GPU may fit only a shard."""
    if config.memory_gb:
        _worker_limits.enter_context(limit_memory(resolve_device(device_type), int(config.memory_gb * 1e9)))
    if not isinstance(models.policy, ModelWrapper):
        is_replicated = config.workers == 1 or find_quantization(config, models.policy)
        precision = config.precision or get_default_precision(device_type)
        config = replace(config, device=device_type if is_replicated else "cpu", precision=precision)
    return build_models(models, config, recipe)
