"""A model's weights with any adapter merged in, computed one module at a time and without modifying the model."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain
from typing import TYPE_CHECKING

from torch import Tensor, nn

from rlmods.models.quantized_experts import QuantizedExperts
from rlmods.models.quantized_layers import QuantizedLayer, dequantize_layers, is_quantized
from rlmods.models.trainable import unwrap_peft_model
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

type _PeftLayer = BaseTunerLayer | AuxiliaryTrainingWrapper


def iterate_merged_weights(
    model: nn.Module, fetch: Callable[[Tensor], Tensor], untie: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and persistent buffers under the base model's names, and each tied weight once.

    `fetch` returns the value to use for one of the model's tensors, for example by gathering its shards. With
    `untie`, a tied weight is yielded under each of its names, so that an adapter can be merged into one of them.
    """
    base_model = unwrap_peft_model(model)
    persistent_names = base_model.state_dict().keys()
    has_adapter_by_weight: dict[Tensor, bool] = {}

    def is_first_use(name: str, weight: Tensor, has_adapter: bool) -> bool:
        if untie or weight not in has_adapter_by_weight:
            has_adapter_by_weight[weight] = has_adapter
            return True
        if has_adapter or has_adapter_by_weight[weight]:
            raise InputError(f"Cannot merge the adapter into {name}, which is tied. Remove it from lora.targets.")
        return False

    def visit_module(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if base_model is not model and _is_peft_layer(module):
            # Trainable tokens are tied like the weight that they replace rows of.
            base_weights = _get_base_layer(module).named_parameters(prefix)
            first_uses = [is_first_use(*item, not hasattr(module, "token_adapter")) for item in base_weights]
            if all(first_uses):
                yield from _merge_copy(module, fetch).state_dict(prefix=f"{prefix}.").items()
            return
        if isinstance(module, QuantizedLayer | QuantizedExperts):
            yield from _copy_dense(module, fetch).state_dict(prefix=f"{prefix}.").items()
            return
        tensors = chain(module.named_parameters(prefix, recurse=False), module.named_buffers(prefix, recurse=False))
        for name, tensor in tensors:
            if name in persistent_names and is_first_use(name, tensor, False):
                yield name, fetch(tensor)
        for name, child in module.named_children():
            yield from visit_module(child, f"{prefix}.{name}".removeprefix("."))

    return visit_module(base_model, "")


def _is_peft_layer(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _get_base_layer(layer: _PeftLayer) -> nn.Module:
    return layer.original_module if hasattr(layer, "original_module") else layer.get_base_layer()


def _copy_dense[Layer: nn.Module](layer: Layer, fetch: Callable[[Tensor], Tensor]) -> Layer:
    """Return a copy of `layer` with its fetched weights, dequantized if they are quantized."""
    if is_quantized(layer):
        layer = deepcopy(layer, {id(weight): weight for weight in layer.parameters()})
        dequantize_layers(layer)
    copies = {id(weight): nn.Parameter(fetch(weight).clone(), requires_grad=False) for weight in layer.parameters()}
    return deepcopy(layer, copies)


def _merge_copy(layer: _PeftLayer, fetch: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return a copy of the module that the PEFT `layer` wraps, with its adapter merged in."""
    layer = _copy_dense(layer, fetch)
    if any(weight.is_meta for weight in layer.parameters()):
        return _get_base_layer(layer)
    # Unstable API: peft's public `merge_and_unload` needs a copy of the whole model. It can go when peft merges one
    # module through a public method.
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()
