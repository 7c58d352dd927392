"""Shards a model over device meshes: FSDP2, with tensor, sequence and expert parallelism inside it."""

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import GradientCheckpointingLayer

from rlmods.distributed.mesh import DeviceMeshes
from rlmods.distributed.sequence_parallel import SequenceParallel
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.learners.fsdp_root import FSDPRoot
from rlmods.learners.shard_loading import load_local_shards
from rlmods.models.base import ModelWrapper, find_wrappers
from rlmods.models.compute_weights import find_float32_parameters
from rlmods.models.quantized_layers import find_quantized_layers
from rlmods.models.trainable import unwrap_peft_model
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

LORA_PARALLELISM_ERROR = "LoRA works with FSDP and sequence parallelism, not with tensor or expert parallelism."


def parallelize(module: nn.Module, meshes: DeviceMeshes, uses_model_parallelism: bool = True) -> FSDPRoot:
    """Shard `module` in place, and move it to the device. Of lazy weights, only this rank's shards are read."""
    wrappers = find_wrappers(module)
    with load_local_shards(module, meshes.device):
        for wrapper in wrappers:
            wrapper.backend.weights.forget_parameters()
            wrapper.backend.device = meshes.device  # The first micro-batches are sized for that device's kernels.
            if uses_model_parallelism:
                _apply_model_parallelism(wrapper, meshes)
        root = _apply_fsdp(module, wrappers, meshes)
    return root.to(meshes.device)


def _apply_fsdp(module: nn.Module, wrappers: list[ModelWrapper], meshes: DeviceMeshes) -> FSDPRoot:
    """Scalars and a wrapper's heads are small, and stay replicated on every rank. So do quantized layers."""
    model_weights = {weight for wrapper in wrappers for weight in wrapper.model.parameters()}
    replicated_weights = {
        weight for weight in module.parameters() if not weight.ndim or (wrappers and weight not in model_weights)
    }
    replicated_weights.update(weight for layer in find_quantized_layers(module) for weight in layer.parameters())
    for wrapper in wrappers:
        if wrapper.precision != "fp32":  # FSDP would round the small weights that must stay in float32.
            float32_weights = find_float32_parameters(wrapper.model)
            replicated_weights.update(weight for weight in float32_weights if not isinstance(weight, DTensor))
        _shard_layers(wrapper, meshes, replicated_weights)
    root = FSDPRoot(module)
    fully_shard(root, mesh=meshes.dense["fsdp"], reshard_after_forward=False, ignored_params=replicated_weights)
    for unit in root.get_units():  # Sum the gradients: each rank's loss is normalized by the global counts.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return root


def _shard_layers(wrapper: ModelWrapper, meshes: DeviceMeshes, replicated_weights: set[nn.Parameter]) -> None:
    """Make an FSDP unit of each layer that runs once in every pass. An image encoder's layers do not."""
    mp_policy = MixedPrecisionPolicy()
    if wrapper.precision != "fp32":
        mp_policy = MixedPrecisionPolicy(wrapper.compute_dtype, torch.float32, cast_forward_inputs=False)
    has_image_encoder = isinstance(wrapper, TransformersWrapper) and wrapper.vision is not None
    model = wrapper.model.get_decoder() if has_image_encoder else wrapper.model
    for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
        for module in layer.modules():
            # Private API. It can go when transformers publicly marks the modules that its expert plan has split.
            if getattr(module, "_is_expert_parallel", False):
                fully_shard(module, mesh=meshes.experts["efsdp"], mp_policy=mp_policy)
        fully_shard(layer, mesh=meshes.dense["fsdp"], mp_policy=mp_policy, ignored_params=replicated_weights)


def _apply_model_parallelism(wrapper: ModelWrapper, meshes: DeviceMeshes) -> None:
    parallel = meshes.parallel
    model = unwrap_peft_model(wrapper.model)
    config = model.config.get_text_config()
    divisors = {"num_attention_heads": parallel.tensor * parallel.sequence, "num_key_value_heads": parallel.tensor}
    for name, worker_count in divisors.items():
        head_count = getattr(config, name, None)
        if head_count and head_count % worker_count:
            raise InputError(f"{worker_count} workers cannot share the model's {name}={head_count} evenly.")
    if parallel.sequence > 1:
        if wrapper.path != "tree":
            raise InputError(f"{type(model).__name__} runs on padded batches, which have no sequence parallelism.")
        if wrapper.backend.layers.states:
            raise InputError(f"{type(model).__name__} has recurrent layers, which have no sequence parallelism.")
        wrapper.sequence_parallel = SequenceParallel(meshes.data["sequence"].get_group())
    if parallel.tensor > 1 or parallel.expert > 1:
        if wrapper.has_adapter:
            raise InputError(LORA_PARALLELISM_ERROR)
        _apply_transformers_plans(model, meshes)
        wrapper.backend.compile = False  # The plans add hooks with collective calls inside the layers.


def _apply_transformers_plans(model: PreTrainedModel, meshes: DeviceMeshes) -> None:
    """Apply transformers' tensor and expert plans to the layers. FSDP shards the embeddings and the output layer.

    `_resolve_parallel_plans`, `_mesh_manager` and the three submodules below are private API. They can go when
    transformers has a public function that applies its plans to an already loaded model, on a given mesh.
    """
    from transformers.distributed import DistributedConfig
    from transformers.distributed.expert_parallel import apply_expert_parallelism
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism
    from transformers.distributed.utils import TransformersDeviceMesh

    parallel = meshes.parallel
    layer_prefixes = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)
    )
    try:
        config = DistributedConfig(
            tp_size=parallel.tensor, fsdp_size=meshes.dense["fsdp"].size(), ep_size=parallel.expert
        )
        tensor_plan, expert_plan, _ = model._resolve_parallel_plans(config)
        tensor_plan = {name: style for name, style in tensor_plan.items() if name.startswith(layer_prefixes)}
        if parallel.tensor > 1 and not tensor_plan:
            raise ValueError("Transformers has no tensor-parallel plan for its layers.")
        model._mesh_manager = TransformersDeviceMesh(meshes.dense, meshes.experts)
        apply_tensor_parallelism(model, meshes.dense["tp"], tensor_plan)
        apply_expert_parallelism(model, meshes.experts["ep"], meshes.dense["tp"], expert_plan)
    except ValueError as error:
        raise InputError(f"Cannot parallelize {type(model).__name__} with {parallel}: {error}") from error
