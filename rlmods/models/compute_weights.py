"""Mixed precision: one set of 16-bit weights for all computation, and float32 master weights for the trainable ones.

The master weights are the model's parameters, so any optimizer, checkpoint or export sees float32. A frozen parameter
is converted to the compute dtype and needs no copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlmods.models.lazy_weights import LazyWeight
from rlmods.models.linear_layers import GradientBufferGetter
from rlmods.models.patches import WeightOverrides, are_patches_enabled, get_parameter_table
from rlmods.models.quantized_layers import find_quantized_layers
from rlmods.models.trainable import unwrap_peft_model
from rlmods.utils.errors import InputError


def compute_fingerprint(weight: Tensor) -> bytes:
    """Return a few hundred evenly spaced values of `weight` as float32, which is enough to identify it."""
    values = (weight.read_uncast(slice(None)) if isinstance(weight, LazyWeight) else weight.detach()).flatten()
    return values[:: len(values) // 256 + 1].to(weight.dtype).float().cpu().numpy().tobytes()


def find_float32_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that transformers keeps in float32 in a 16-bit model, such as a router's bias."""
    # Private API: it can go when transformers has a public accessor for these patterns.
    patterns = getattr(unwrap_peft_model(model), "_keep_in_fp32_modules_strict", None) or ()
    if not patterns:
        return set()
    return {weight for name, weight in model.named_parameters() if any(pattern in name for pattern in patterns)}


class ComputeWeights:
    """Converts the parameters of `model` in place, and holds a copy in `dtype` of those that stay float32."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._copies: dict[Tensor, Tensor] = {}
        self._locations: list[tuple[nn.Module, str, Tensor]] = []
        self.original_fingerprints: dict[Tensor, bytes] = {}
        """The fingerprint of each frozen parameter before it was rounded, by which checkpoints identify it."""
        if dtype == torch.float32:
            model.float()
        self.convert_parameters()

    def convert_parameters(self) -> None:
        """Give each parameter the dtype for its `requires_grad`."""
        for layer in find_quantized_layers(self._model):
            layer.weight_dtype = self._dtype
        float32_parameters = find_float32_parameters(self._model)
        for weight in filter(Tensor.is_floating_point, self._model.parameters()):
            dtype = torch.float32 if weight.requires_grad or weight in float32_parameters else self._dtype
            if weight.dtype != dtype:
                if dtype != torch.float32:
                    self.original_fingerprints[weight] = compute_fingerprint(weight)
                weight.data = weight.data.to(dtype)

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        """Round the master weights into their copies, in place, so that CUDA graphs stay valid."""
        if self._dtype == torch.float32:
            if any(weight.dtype in (torch.bfloat16, torch.float16) for weight in self._model.parameters()):
                raise InputError(
                    "This wrapper has precision='fp32', but its model's weights have since been converted to 16 bits, "
                    "as wrapping it again with precision='bf16' does. Give each wrapper its own copy of the model."
                )
            return
        if not are_patches_enabled():  # Autocast then casts the master weights in each call.
            return
        float32_parameters = find_float32_parameters(self._model)
        self._locations = [
            (module, name, weight)
            for module in self._model.modules()
            for name, weight in get_parameter_table(module).items()
            if weight is not None and _needs_copy(weight) and weight not in float32_parameters
        ]
        self._copies = {weight: self._get_or_allocate_copy(weight) for _, _, weight in self._locations}
        if self._copies:
            # Through `data`, which has its own version counter: a pending backward pass may have saved the copy.
            # Private API: one kernel launch for all tensors. Use `torch.foreach.copy_` once the minimum
            # supported torch has it, as 2.16 does.
            torch._foreach_copy_([copy.data for copy in self._copies.values()], list(self._copies))

    def bind(self, get_gradient_buffer: GradientBufferGetter | None = None) -> WeightOverrides:
        """Return the copies as of the last `refresh`. With `get_gradient_buffer`, gradients reach the masters."""
        copies = self._copies
        if get_gradient_buffer and torch.is_grad_enabled():
            copies = {
                master: _MasterGradient.apply(master, copy, partial(get_gradient_buffer, master))
                for master, copy in copies.items()
            }
        return {(module, name): copies[master] for module, name, master in self._locations}

    def release(self) -> None:
        """Free the copies until the next `refresh`."""
        self._copies = {}
        self._locations = []

    def forget_parameters(self) -> None:
        """Drop all references to the parameters, which would keep their memory after sharding has replaced them."""
        self.release()
        self.original_fingerprints.clear()

    def _get_or_allocate_copy(self, master: Tensor) -> Tensor:
        copy = self._copies.get(master)
        if copy is not None and (copy.device, copy.shape) == (master.device, master.shape):
            return copy
        return torch.empty_like(master, dtype=self._dtype)


def _needs_copy(weight: Tensor) -> bool:
    """Return whether `weight` is a master weight. FSDP casts a sharded parameter itself."""
    return weight.dtype == torch.float32 and not isinstance(weight, DTensor)


class _MasterGradient(torch.autograd.Function):
    """A differentiable `master.to(copy.dtype)`, for a `copy` that already holds the result."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, copy: Tensor, get_gradient_buffer: Callable[[], Tensor | None]) -> Tensor:
        ctx.get_gradient_buffer = get_gradient_buffer
        ctx.set_materialize_grads(False)
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        if (grad := grads[0]) is None:
            return None, None, None
        if (buffer := ctx.get_gradient_buffer()) is None:
            return grad.float(), None, None
        buffer.add_(grad.float() if grad.is_sparse else grad)
        return None, None, None
