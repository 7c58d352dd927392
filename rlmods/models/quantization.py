"""Checkpoints that are already quantized: those that can be trained are converted without loss, and others rejected."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlmods.kernels.quantized_matmul import QuantizedMatrix, dequantize_matrix
from rlmods.models.quantized_layers import find_quantized_layers, install_matrix
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt
    from transformers import PreTrainedConfig

BASE_QUANTIZATION_FILE = "quantization.json"
"""Beside an adapter, or a model that it was merged into, it names the quantization of the adapter's base model."""
_STORED_METHODS = ("nf4", "int8", "fp4")  # Only a bitsandbytes checkpoint has fp4 weights.
_FP8_METHODS = ("fp8", "fbgemm_fp8")


def get_quantization_method(config: PreTrainedConfig) -> str | None:
    """Return the `quant_method` of `config`, or None if its weights are unquantized or dequantized on load."""
    settings = _get_settings(config)
    method = settings.get("quant_method", "bitsandbytes")
    return None if not settings or settings.get("dequantize") else str(getattr(method, "value", method))


def get_bitsandbytes_method(config: PreTrainedConfig) -> str | None:
    """Return "nf4", "fp4" or "int8" for a checkpoint that bitsandbytes has quantized, and None for any other."""
    if get_quantization_method(config) != "bitsandbytes":
        return None
    settings = _get_settings(config)
    return "int8" if settings.get("load_in_8bit") else str(settings.get("bnb_4bit_quant_type", "fp4"))


def check_not_fp8(config: PreTrainedConfig) -> None:
    """Raise `InputError` for FP8 weights, whose scales a wrapper would drop when it converts them to its dtype."""
    if (method := get_quantization_method(config)) in _FP8_METHODS:
        raise InputError(
            f"The model has FP8 weights (quant_method={method!r}), whose scales the transformers wrappers do not "
            "apply. Use its bf16 checkpoint. To sample in FP8, also set sampler=vllm and fp8=true."
        )


def check_trainable(config: PreTrainedConfig, is_loaded: bool = False) -> None:
    """Raise `InputError` for quantized weights, except those of bitsandbytes, and MXFP4 that loading dequantizes."""
    check_not_fp8(config)
    method = get_quantization_method(config)
    if method == "mxfp4" and is_loaded:
        raise InputError("MXFP4 kernels have no backward pass. Load the model with Mxfp4Config(dequantize=True).")
    if method not in (None, "mxfp4", "bitsandbytes"):
        raise InputError(
            f"Cannot train a model with quant_method={method!r}: the trained weights could not be merged and saved. "
            "Use its unquantized checkpoint, with quantization=nf4 or int8 to save memory."
        )


def convert_bitsandbytes_layers(model: TransformersModel) -> None:
    """Make each bitsandbytes layer of `model` a `QuantizedLayer` with the same weight, and freeze the base model."""
    if get_quantization_method(model.config) != "bitsandbytes":
        return
    from bitsandbytes.nn import Linear4bit, Linear8bitLt
    from peft.tuners import lora

    dtype = model.dtype
    for layer in list(model.modules()):
        if isinstance(layer, Linear4bit | Linear8bitLt):
            matrix = _read_4bit_matrix(layer) if isinstance(layer, Linear4bit) else _read_8bit_matrix(layer)
            install_matrix(layer, matrix, getattr(layer, "source_cls", None) is Conv1D, dtype)
            for name in ("quant_state", "state"):  # They reference the old parameter.
                vars(layer).pop(name, None)
    for layer in model.modules():
        if isinstance(layer, lora.Linear4bit | lora.Linear8bitLt):  # Their `merge` would quantize the sum again.
            is_transposed = isinstance(layer.get_base_layer(), Conv1D)
            layer.__class__ = lora.Linear
            layer.fan_in_fan_out = layer.is_target_conv_1d_layer = is_transposed
    base_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    # Private API: an export reverts these conversions to get the checkpoint's tensor names. It can go when
    # `remove_quantization_config` keeps those that do not read quantized weights.
    conversions = [
        conversion
        for conversion in vars(base_model).get("_weight_conversions") or ()
        if not any("bitsandbytes" in type(operation).__module__ for operation in getattr(conversion, "operations", ()))
    ]
    base_model.hf_quantizer.remove_quantization_config(base_model)
    base_model._weight_conversions = conversions or None
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # peft selects its layers by them.
        vars(base_model).pop(name, None)
    if base_model is model:
        model.requires_grad_(False)


def dequantize_saved_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors of a bitsandbytes checkpoint with dense weights, and without their quantization states."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    dense = dict(tensors)
    for name in tensors:
        if name.endswith(".SCB"):
            layer_name = name.removesuffix(".SCB")
            values, scales = dense[f"{layer_name}.weight"], dense.pop(name).float().view(torch.int32)
            matrix = QuantizedMatrix(values, scales, "int8", len(values), values.shape[1], values.shape[1])
            dense[f"{layer_name}.weight"] = dequantize_matrix(matrix, torch.float32)
            dense.pop(f"{layer_name}.weight_format", None)
        elif ".quant_state." in name:
            weight_name = name.partition(".quant_state.")[0]
            state = {key: dense.pop(key) for key in tensors if key.startswith(f"{weight_name}.")}
            dense[weight_name] = dequantize_4bit(dense[weight_name], QuantState.from_dict(state, torch.device("cpu")))
    return dense


def save_base_quantization(model: nn.Module, directory: Path) -> None:
    """Write `BASE_QUANTIZATION_FILE` if `model` has an adapter on a quantized base. Otherwise remove it."""
    file = directory / BASE_QUANTIZATION_FILE
    if hasattr(model, "merge_and_unload") and (layers := find_quantized_layers(model)):
        file.write_text(json.dumps({"quantization": layers[0].matrix.method}))
    else:
        file.unlink(missing_ok=True)


def read_base_quantization(file: Path) -> str:
    """Return the method that a `BASE_QUANTIZATION_FILE` names."""
    try:
        method = json.loads(file.read_bytes())["quantization"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f'{file} must contain an object such as {{"quantization": "nf4"}} ({error!r}).') from error
    if method not in _STORED_METHODS:
        raise InputError(f"{file} has quantization={method!r}, but it must be one of {', '.join(_STORED_METHODS)}.")
    return method


def check_not_requantized(name: str | Path, base_method: str | None, method: str | None) -> None:
    """Raise `InputError` if `method` would round a merged adapter's weights back to those of its quantized base."""
    if method and method == base_method:
        raise InputError(
            f"quantization={method} would undo most of the training of {str(name)!r}: merging its adapter changes "
            f"most {method} weights by less than one quantization step. Continue the adapter instead, from adapter/ "
            "or a checkpoint with the same lora options, or unset quantization."
        )


def _get_settings(config: PreTrainedConfig) -> Mapping[str, object]:
    settings = getattr(config, "quantization_config", None) or {}
    return settings if isinstance(settings, Mapping) else settings.to_dict()


def _read_4bit_matrix(layer: Linear4bit) -> QuantizedMatrix:
    from bitsandbytes.functional import dequantize_blockwise

    state = vars(layer.weight)["quant_state"]
    assert state is not None
    if getattr(state, "packing_format_for_cpu", False):
        raise InputError("bitsandbytes has repacked this model's weights for CPU inference. Load the model again.")
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    values = layer.weight.data.view(-1).view(torch.uint8).view(-1, 1)
    shape = layer.out_features, layer.in_features
    return QuantizedMatrix(values, scales.float().view(torch.int32), state.quant_type, *shape, state.blocksize)


def _read_8bit_matrix(layer: Linear8bitLt) -> QuantizedMatrix:
    # The layer's first call moves the scales to its `state`.
    scales = vars(layer.weight)["SCB"] if layer.state.SCB is None else layer.state.SCB
    if scales is None:
        raise InputError("llm_int8_has_fp16_weight=True is not supported. Load the model without that setting.")
    shape = layer.out_features, layer.in_features
    return QuantizedMatrix(layer.weight.data, scales.float().view(torch.int32), "int8", *shape, layer.in_features)
