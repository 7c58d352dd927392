"""Estimates the memory of each component of a run, on the learner's device, from its config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import psutil
import torch

from rlmods.config.schema import Config
from rlmods.core.micro_batches import count_pass_tokens, plan_micro_batches
from rlmods.inference.engine_pool import get_default_cache_gb
from rlmods.kernels.matmul import has_onednn
from rlmods.learners.memory import select_token_budget
from rlmods.models.base import DTYPES, ModelWrapper
from rlmods.models.cost import PassMemory, PassSettings
from rlmods.recipes.recipe import Recipe
from rlmods.training.model_builder import ModelSources
from rlmods.training.model_shapes import ModelShape, measure_model

_ASSUMED_PROMPT_TOKENS = 256
_ASSUMED_ROW_TOKENS = 1024
_MATRIX_STATE_BYTES = {"adamw": 8, "adamw_8bit": 2, "muon": 4}
_CPU_SAVED_LOGITS = 2**26
_CPU_LIBRARY_BYTES = 15 * 10**7  # Kernels and thread pools that a process touches only once it computes.
# Fitted to benchmarks/memory.py: the temporaries of LoRA, of dequantization and of merging fragment a CPU's heap.
_LORA_HEAP_FACTOR = 1.5
_QLORA_HEAP_FACTOR = 1.75
_DEQUANTIZED_HEAP_OVERHEAD = 0.3
_PREFILL_TOKENS = 4096
_CACHE_GROWTH = 1.5
_SHARED_VLLM_FRACTION = 0.3


class Hardware(NamedTuple):
    device_type: str
    precision: str
    memory_bytes: int


class RowShape(NamedTuple):
    """The rows of a step: groups of rows that share a prompt."""

    group_count: int
    group_size: int
    prompt_tokens: int
    completion_tokens: int


class MicroBatchShape(NamedTuple):
    token_count: int
    is_checkpointed: bool
    activation_bytes: float
    keeps_kv_cache: bool


@dataclass(frozen=True)
class MemoryPlan:
    """Calculated memory, in bytes."""

    hardware: Hardware
    rows: RowShape
    micro_batch: MicroBatchShape
    phases: Mapping[str, Mapping[str, float]]
    """By phase of the run, the size of each component that exists at its peak."""
    minimum_bytes: float
    """The tensors that an optimizer step needs, whatever the lengths of the rows."""

    @property
    def peak_bytes(self) -> float:
        return max(sum(components.values()) for components in self.phases.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.memory_bytes


class MemoryPlanner:
    """Plans variants of one run, and measures each of its models once per choice of trainable weights."""

    def __init__(self, models: ModelSources, recipe: Recipe) -> None:
        self.models = models
        self._recipe = recipe
        self._trained_shapes: dict[str, list[ModelShape]] = {}
        frozen_sources = [source for source in (models.teacher, models.reference) if source is not None]
        self._frozen_shapes = [measure_model(source, None) for source in frozen_sources[:1]]

    def get_trained_shapes(self, config: Config) -> list[ModelShape]:
        """Return the shape of the policy, and of a separate critic."""
        key = repr((config.lora.rank, config.lora.targets, config.trainable_layers))
        if key not in self._trained_shapes:
            policy = measure_model(self.models.policy, config, self._recipe.reads_key("scores"))
            critics = [] if self.models.critic is None else [measure_model(self.models.critic, config)]
            self._trained_shapes[key] = [policy, *critics]
        return self._trained_shapes[key]

    @cached_property
    def _process_bytes(self) -> int:
        """The resident set on first use, when libraries are imported, without any models that the user has loaded."""
        modules = [source for source in vars(self.models).values() if isinstance(source, torch.nn.Module)]
        weights = {weight for module in modules for weight in module.parameters() if weight.is_cpu}
        resident_bytes = psutil.Process().memory_info().rss - sum(weight.nbytes for weight in weights)
        return max(resident_bytes, 0) + _CPU_LIBRARY_BYTES

    def create_plan(self, config: Config, hardware: Hardware) -> MemoryPlan:
        if isinstance(policy := self.models.policy, ModelWrapper):
            settings = {name: vars(policy)[name] for name in ("gradient_checkpointing", "offload_activations")}
            config = replace(config, **settings)
        shapes = self.get_trained_shapes(config)
        is_cpu = hardware.device_type == "cpu"
        rows = self._get_row_shape(config, shapes[0])
        state = self._count_state(config, hardware, shapes)
        gradients = {"gradients": 4 * sum(shape.trainable_count for shape in shapes) / (config.workers or 1)}
        step = state | gradients
        minimum_bytes = sum(step.values()) - state["16-bit copies"]
        resident = state | self._count_other_processes(config, hardware, shapes[0])
        if config.workers > 1:
            gradients["gathered embeddings"] = sum(_count_gathered_embeddings(shape, hardware) for shape in shapes)
        step = resident | gradients
        if config.offload_optimizer and not is_cpu:
            resident["optimizer state"] = 0

        samples_locally = (not self._recipe.form or config.eval_reward) and config.sampler == "local"
        sampling = _count_sampling(config, hardware, shapes[0], rows) if samples_locally and not config.uses_ray else {}
        concurrent = sampling if config.max_staleness else {}
        cache = {} if is_cpu or config.max_staleness else {"KV cache": sampling.get("KV cache", 0)}
        free_bytes = hardware.memory_bytes - sum((resident | gradients | concurrent).values())
        micro_batch = _select_micro_batch(config, hardware, shapes, rows, free_bytes, sum(cache.values()))
        update = resident | gradients | concurrent | (cache if micro_batch.keeps_kv_cache else {})
        phases = {"sampling": resident | sampling} if sampling else {}
        phases["update"] = update | {"activations": micro_batch.activation_bytes}
        if config.offload_optimizer and not is_cpu:
            phases["optimizer"] = step
        if is_cpu:
            phases["saving"] = resident | {"exported copy": _count_export(config, hardware, shapes[0])}
            _add_freed_heap(phases, sum(resident.values()), hardware, shapes[0])
        return MemoryPlan(hardware, rows, micro_batch, phases, minimum_bytes)

    def _get_row_shape(self, config: Config, shape: ModelShape) -> RowShape:
        """Return the longest rows that the options allow, with an assumed length where they set no limit."""
        max_tokens = min(filter(None, [config.max_tokens, shape.context_length]), default=2**31)
        if self._recipe.form:
            row_tokens = min(config.max_tokens or _ASSUMED_ROW_TOKENS, max_tokens)
            return RowShape(config.batch_size, 2 if self._recipe.loss.together else 1, 0, row_tokens)
        prompt_tokens = min(config.max_prompt_tokens or _ASSUMED_PROMPT_TOKENS, max_tokens - 1)
        has_turns = config.tools or config.transforms or config.env or config.agent or config.agent_command
        task_limits = [int(str(task.get("max_new_tokens") or config.max_new_tokens)) for task in config.tasks.values()]
        max_new_tokens = max_tokens if has_turns and config.max_tokens else max(task_limits or [config.max_new_tokens])
        completion_tokens = min(max_new_tokens, max_tokens - prompt_tokens)
        return RowShape(config.prompts_per_step, config.group_size, prompt_tokens, completion_tokens)

    def _count_state(self, config: Config, hardware: Hardware, shapes: list[ModelShape]) -> dict[str, float]:
        """Return the size of the tensors that exist throughout the run. FSDP2 shards all but quantized weights."""
        itemsize = DTYPES[hardware.precision].itemsize
        trainable_count = sum(shape.trainable_count for shape in shapes)
        matrix_count = sum(shape.updated_matrix_count for shape in shapes)
        other_count = sum(shape.updated_count for shape in shapes) - matrix_count
        reference_bytes = sum(shape.count_frozen_bytes(itemsize, None) for shape in self._frozen_shapes)
        if self._recipe.reads_key("ref_log_probs") and not self._frozen_shapes:
            reference_bytes = 4 * shapes[0].trainable_count
        state: dict[str, float] = {
            "frozen weights": sum(shape.count_frozen_bytes(itemsize, config.quantization) for shape in shapes),
            "trainable weights": 4 * trainable_count,
            "16-bit copies": 0 if itemsize == 4 or config.workers > 1 else itemsize * trainable_count,
            "optimizer state": _MATRIX_STATE_BYTES[config.optimizer.name] * matrix_count + 8 * other_count,
            "teacher" if config.teacher else "reference": reference_bytes,
        }
        state = {name: size / (config.workers or 1) for name, size in state.items()}
        if config.workers > 1:
            quantized_bytes = sum(shape.count_frozen_bytes(0, config.quantization) for shape in shapes)
            state["frozen weights"] += quantized_bytes * (1 - 1 / config.workers)
        return state

    def _count_other_processes(self, config: Config, hardware: Hardware, shape: ModelShape) -> dict[str, float]:
        """Return the memory of the interpreter on a CPU, and that of a vLLM engine on the learner's device."""
        sizes: dict[str, float] = {}
        if hardware.device_type == "cpu":
            sizes["Python and libraries"] = self._process_bytes
        if config.sampler == "vllm" and not (config.uses_ray or config.share_devices):
            fraction = float(str(config.vllm.get("gpu_memory_utilization", _SHARED_VLLM_FRACTION)))
            weight_bytes = DTYPES[hardware.precision].itemsize * (shape.frozen_count + shape.trainable_count)
            sizes["vLLM"] = max(fraction * hardware.memory_bytes * (hardware.device_type == "cuda"), weight_bytes)
        return sizes


def _count_gathered_embeddings(shape: ModelShape, hardware: Hardware) -> int:
    """FSDP2 keeps the embeddings and the output layer unsharded during a step, with any gradients and 16-bit copies."""
    itemsize = DTYPES[hardware.precision].itemsize
    return itemsize * shape.embedding_count + (4 if itemsize == 4 else 8) * shape.trainable_embedding_count


def _count_sampling(config: Config, hardware: Hardware, shape: ModelShape, rows: RowShape) -> dict[str, float]:
    dtype = DTYPES[hardware.precision]
    row_count = rows.group_count * rows.group_size
    prompt_tokens = rows.group_count * rows.prompt_tokens
    capacity = max(_CACHE_GROWTH * prompt_tokens, 1024)
    while capacity < prompt_tokens + row_count * rows.completion_tokens:
        capacity *= _CACHE_GROWTH
    state_count = row_count + rows.group_count  # Each prompt keeps a snapshot.
    cache_bytes = capacity * shape.kv_values_per_token * dtype.itemsize + state_count * shape.state_bytes_per_sequence
    cache_gb = config.cache_gb or get_default_cache_gb(hardware.device_type, hardware.memory_bytes)
    memory = shape.cost.estimate_memory(PassSettings(dtype, has_gradients=False))
    weight_bytes = dtype.itemsize * shape.trainable_count if config.max_staleness else 0.0
    if hardware.device_type == "cpu" and dtype == torch.float32 and has_onednn():  # The engine packs dense weights.
        is_quantized = bool(config.quantization or shape.stored_quantization)
        weight_bytes += 4 * (shape.linear_count - is_quantized * shape.quantizable_linear_count)
    return {
        "sampler's weights": weight_bytes,
        "KV cache": min(cache_bytes, cache_gb * 1e9),
        "activations": min(prompt_tokens, _PREFILL_TOKENS) * memory.temporary / 2 + 3 * row_count * memory.logits,
    }


def _select_micro_batch(
    config: Config, hardware: Hardware, shapes: list[ModelShape], rows: RowShape, free_bytes: float, cache_bytes: float
) -> MicroBatchShape:
    """Make the decisions of `MicroBatchSizer`, and estimate the memory of the largest micro-batch."""
    dtype = DTYPES[hardware.precision]
    is_gpu = hardware.device_type == "cuda"
    replays_routing = config.sampler == "vllm" and bool(shapes[0].targets_without_experts)
    replays_routing &= bool(config.vllm.get("enable_return_routed_experts", True))
    is_compiled = is_gpu and config.compile and dtype != torch.float32 and shapes[0].has_linear_memory
    is_compiled &= not replays_routing

    def estimate_memory(is_checkpointed: bool) -> PassMemory:
        settings = PassSettings(dtype, True, is_compiled, is_checkpointed, config.offload_activations)
        return PassMemory(*map(sum, zip(*(shape.cost.estimate_memory(settings) for shape in shapes), strict=True)))

    half_gradient_bytes = 2 * sum(shape.trainable_count for shape in shapes) * (dtype != torch.float32)
    half_gradient_bytes *= config.workers <= 1
    free_bytes -= half_gradient_bytes
    row_tokens = rows.prompt_tokens + rows.completion_tokens
    is_checkpointed = bool(config.gradient_checkpointing or config.offload_activations)
    keeps_kv_cache = estimate_memory(is_checkpointed).count_fitting_tokens(free_bytes - cache_bytes) >= row_tokens
    free_bytes -= cache_bytes * keeps_kv_cache
    if config.gradient_checkpointing is None:
        is_checkpointed |= estimate_memory(False).count_fitting_tokens(free_bytes) < row_tokens
    memory = estimate_memory(is_checkpointed)
    fitting_count = memory.count_fitting_tokens(free_bytes)
    budget = select_token_budget(fitting_count, row_tokens, hardware.device_type, shapes[0].has_linear_memory)
    token_count, row_count = _find_largest_pass(config, hardware, rows, config.micro_batch_tokens or budget)

    max_logit_bytes = hardware.memory_bytes / 10 if is_gpu else _CPU_SAVED_LOGITS * dtype.itemsize
    logit_bytes = min(row_count * rows.completion_tokens * memory.logits, max_logit_bytes * (1.25 if is_gpu else 1))
    layer_bytes = token_count * memory.temporary + is_gpu * row_count * row_tokens * memory.gathered_key
    # The backward pass frees the logits before it reaches a layer, and the activations as it computes gradients.
    activation_bytes = max(
        token_count * memory.saved + max(logit_bytes, layer_bytes), half_gradient_bytes + layer_bytes
    )
    if shapes[0].has_adapter and not is_gpu:
        is_quantized = config.quantization or shapes[0].stored_quantization
        activation_bytes *= _QLORA_HEAP_FACTOR if is_quantized else _LORA_HEAP_FACTOR
    return MicroBatchShape(token_count, is_checkpointed, activation_bytes, keeps_kv_cache)


def _find_largest_pass(config: Config, hardware: Hardware, rows: RowShape, budget: int) -> tuple[int, int]:
    """Return the token count and the row count of the largest micro-batch that the learner would plan for `rows`."""
    row_count = min(rows.group_count * rows.group_size, config.minibatch_size or 2**31)
    row_count = min(math.ceil(row_count / (config.workers or 1)), 4 * math.ceil(budget / rows.completion_tokens))
    lengths = rows.prompt_tokens, rows.completion_tokens
    tokens = [np.repeat([index // rows.group_size, index], lengths) for index in range(row_count)]
    unit_size = 1 if rows.prompt_tokens else rows.group_size  # Offline, a group is a preference pair.
    row_groups = [list(range(row_count)[start : start + unit_size]) for start in range(0, row_count, unit_size)]
    plan = plan_micro_batches(tokens, row_groups, budget, True, torch.device(hardware.device_type))
    count_tokens = partial(count_pass_tokens, shares_prefixes=True)
    return max((count_tokens([tokens[index] for index in indices]), len(indices)) for indices in plan)


def _add_freed_heap(
    phases: dict[str, dict[str, float]], resident_bytes: float, hardware: Hardware, shape: ModelShape
) -> None:
    """A process keeps the heap of its activations. Other phases reuse it, except for a copy of the large embedding."""
    embedding_bytes = DTYPES[hardware.precision].itemsize * shape.cost.vocabulary_size * shape.cost.hidden_size
    for name in [name for name in phases if name != "update"]:
        reused_bytes = max(sum(phases[name].values()) - resident_bytes - embedding_bytes, 0)
        phases[name]["freed heap"] = max(phases["update"]["activations"] - reused_bytes, 0)


def _count_export(config: Config, hardware: Hardware, shape: ModelShape) -> float:
    """Return the host memory of saving: a dense copy, unless the weights can be saved as is, and its temporaries."""
    itemsize = DTYPES[config.save_dtype or hardware.precision].itemsize
    is_copied = shape.has_adapter or itemsize < 4 or (shape.frozen_count > 0 and hardware.precision != "fp32")
    weight_count = is_copied * (shape.frozen_count + shape.trainable_count)
    export_bytes: float = itemsize * (weight_count + shape.cost.vocabulary_size * shape.cost.hidden_size)
    if config.quantization or shape.stored_quantization:
        export_bytes += shape.count_frozen_bytes(0, config.quantization)
        export_bytes += _DEQUANTIZED_HEAP_OVERHEAD * itemsize * shape.quantizable_count
    return export_bytes
