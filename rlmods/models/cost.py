"""Estimates the floating-point operations and activation memory of one token from a model's weight shapes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from rlmods.core.micro_batches import MAX_KEYS_PER_TOKEN
from rlmods.models.quantized_weights import QuantizedWeight
from rlmods.models.types import TransformersModel

# The activations that a layer saves, relative to the inputs and outputs of its matmuls. In eager mode, a 16-bit
# RMSNorm saves its float32 intermediates too.
_SAVED_FACTOR = 1.0
_EAGER_HALF_SAVED_FACTOR = 1.4
_MEMORY_FRACTION = 0.8  # The rest covers fragmentation, and the KV cache of a sampler that runs at the same time.


class PassSettings(NamedTuple):
    """How a forward pass runs."""

    dtype: torch.dtype
    has_gradients: bool
    is_compiled: bool = False
    is_checkpointed: bool = False
    offloads_activations: bool = False


class PassMemory(NamedTuple):
    """The bytes that one token of a micro-batch needs."""

    saved: float
    """Saved for the backward pass."""
    temporary: float
    """Held while one layer runs."""
    gathered_key: float
    """Per key that attention gathers: FlashAttention's backward pass holds two gradients per key and query head."""
    logits: float

    def count_fitting_tokens(self, free_bytes: float) -> int:
        """Return the number of tokens that fit in `free_bytes` with a margin, whatever their prefix tree."""
        token_bytes = self.saved + self.temporary + MAX_KEYS_PER_TOKEN * self.gathered_key + self.logits
        return max(int(_MEMORY_FRACTION * free_bytes / max(token_bytes, 1)), 0)


@dataclass(frozen=True)
class TokenCost:
    """The sizes that determine the cost of one token in a model."""

    parameter_count: float
    """The number of weights that one token is multiplied by. In a mixture of experts, only active experts count."""
    trainable_count: float
    layer_widths: tuple[float, ...]
    """For each layer, the sum of the input and output features of its matmuls."""
    frozen_layer_count: int
    """The number of bottom layers that the backward pass does not reach."""
    hidden_size: int
    vocabulary_size: int

    @classmethod
    def calculate(cls, model: TransformersModel) -> TokenCost:
        config = model.config.get_text_config()
        active_expert_count = getattr(config, "num_experts_per_tok", None)
        output_layer = model.get_output_embeddings() if model.can_generate() else None
        embedding_weights = {
            weight for module in model.modules() if type(module) is nn.Embedding for weight in module.parameters()
        }
        embedding_weights -= set(output_layer.parameters() if output_layer else ())

        def count_matrices(shape: tuple[int, ...]) -> float:
            """Return how many matrices of a weight a token uses. Experts are stored as one tensor, [experts, a, b]."""
            stored_count = math.prod(shape[:-2])
            return min(active_expert_count or stored_count, stored_count)

        sizes = {
            weight: count_matrices(shape) * math.prod(shape[-2:])
            for _, weight, shape in _iterate_matrices(model)
            if weight not in embedding_weights
        }
        layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        layer_widths = [
            sum(
                count_matrices(shape) * sum(shape[-2:])
                for name, weight, shape in _iterate_matrices(layer)
                if weight in sizes and "lora_" not in name  # An adapter reads the input of its base layer.
            )
            for layer in layers
        ]
        is_trained = [any(weight.requires_grad for weight in layer.parameters()) for layer in layers]
        return cls(
            parameter_count=sum(sizes.values()),
            trainable_count=sum(size for weight, size in sizes.items() if weight.requires_grad),
            layer_widths=tuple(layer_widths),
            frozen_layer_count=is_trained.index(True) if any(is_trained) else 0,
            hidden_size=getattr(config, "hidden_size", 0),
            vocabulary_size=config.vocab_size if output_layer else 0,
        )

    @property
    def training_flops(self) -> float:
        """FLOPs of a forward and backward pass, without attention scores: 6 per trainable weight, 4 per frozen one."""
        return 4 * self.parameter_count + 2 * self.trainable_count

    def estimate_memory(self, settings: PassSettings) -> PassMemory:
        is_eager_half = not settings.is_compiled and settings.dtype != torch.float32
        factor = _EAGER_HALF_SAVED_FACTOR if is_eager_half else _SAVED_FACTOR
        widths = self.layer_widths[self.frozen_layer_count :]
        if not settings.has_gradients or settings.offloads_activations:
            saved = 0.0
        else:
            saved = len(widths) * self.hidden_size if settings.is_checkpointed else factor * sum(widths)
        temporary = 2 * factor * max(self.layer_widths, default=0)
        counts = saved, temporary, 3 * self.hidden_size, self.vocabulary_size
        return PassMemory(*(count * settings.dtype.itemsize for count in counts))


def _iterate_matrices(root: nn.Module) -> Iterator[tuple[str, nn.Parameter, tuple[int, ...]]]:
    """Yield each weight of at least two dimensions with the name of its module, and its shape before quantization."""
    for name, module in root.named_modules():
        if isinstance(module, QuantizedWeight):
            yield name, module.quantized_weight, module.dense_shape
        else:
            yield from ((name, weight, weight.shape) for weight in module.parameters(recurse=False) if weight.ndim >= 2)
