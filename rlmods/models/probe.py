"""Detects which optimizations reproduce a model's forward pass, by testing them on a few tokens in float32."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Private API: maps over an operator's tensor arguments. It can go when `torch.utils.pytree` is public.
from torch.utils._pytree import tree_map_only

from rlmods.kernels.attention import AttentionParams
from rlmods.kernels.grouped_matmul import grouped_matmul
from rlmods.kernels.layer_specs import AttentionSpec, ModelLayers, StateSpec
from rlmods.kernels.recurrence import RecurrentInputs
from rlmods.kernels.selection import summarize_error
from rlmods.models.experts import build_expert_forwards
from rlmods.models.lazy_weights import use_placeholder_weights
from rlmods.models.patches import are_patches_enabled, override_attribute
from rlmods.models.prefix_tree import PrefixTree
from rlmods.models.recurrence import RECURRENT_LAYER_TYPES, SCAN_LAYER_TYPES, get_layer_types, use_torch_kernels
from rlmods.models.runner import ForwardRunner
from rlmods.models.scoring import OutputLayerType, build_model_inputs
from rlmods.models.types import TransformersModel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_TOLERANCE = 1e-3  # Relative to the standard deviation of the logits.
_SUPPORTED_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "mlp",
    "moe",
} | RECURRENT_LAYER_TYPES
_UNKNOWN_KERNEL = (
    "its tokens interact outside of the replaceable kernels (causal attention, convolution, Gated DeltaNet, Mamba-2)"
)


@dataclass(frozen=True)
class ModelCapabilities:
    """The result of `probe_model`."""

    layers: ModelLayers
    output_layer_type: OutputLayerType
    supports_graph_capture: bool = False


class _Float32Mode(TorchFunctionMode):
    """Upcasts 16-bit arguments operator by operator, so the model needs no float32 copy of its frozen weights."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function.__name__ == "__get__":  # An attribute of a tensor.
            value = function(*args)
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF_DTYPES else value
        upcast_args, upcast_kwargs = tree_map_only(Tensor, _upcast, (args, kwargs or {}))
        return function(*upcast_args, **upcast_kwargs)


@torch.no_grad()
def probe_model(model: TransformersModel) -> ModelCapabilities:
    """Return the optimizations that reproduce the logits of the language model `model`. All require patches."""
    if not are_patches_enabled():
        return ModelCapabilities(ModelLayers(), "opaque")
    for rows in _build_trial_rows(model.config.get_text_config()):
        with _compute_in_float32(model):
            capabilities = _probe_on_rows(model, rows)
        if capabilities.layers.supports_tree or _find_unsupported_feature(model.config):
            break
    return capabilities


def _probe_on_rows(model: TransformersModel, rows: np.ndarray) -> ModelCapabilities:
    runner = ForwardRunner(model, torch.float32)
    tokens = torch.from_numpy(rows).to(runner.device)

    def compute_tree_logits(runner: ForwardRunner) -> Tensor:
        inputs, paths = build_model_inputs(runner, list(rows), use_tree=True)
        return runner(**inputs).logits[0, np.stack(paths)]

    with _configure_for_comparison(model):
        expected = runner(tokens, attention_mask=torch.ones_like(tokens)).logits
        output_layer_type = _detect_output_layer_type(runner, tokens, expected)
        reason = _find_unsupported_feature(model.config)
        if reason := reason or _find_mismatch(expected, partial(compute_tree_logits, runner)):
            return ModelCapabilities(ModelLayers(plain_reason=reason), output_layer_type)
        has_experts = bool(build_expert_forwards(model, grouped_matmul)) and outputs_match(
            expected, partial(compute_tree_logits, ForwardRunner.for_probing_experts(model, grouped_matmul))
        )
    tree = PrefixTree(list(rows), runner.device)
    layers = _record_layers(runner, tree)
    if not layers.supports_tree:
        return ModelCapabilities(layers, output_layer_type)
    if has_experts:  # The check for host reads covers the model's code, and no kernel.
        runner = ForwardRunner.for_probing_experts(model, lambda rows, weight, _: rows @ weight[0])
    is_capturable = runner.device.type == "cuda" and not _synchronizes_with_host(partial(_record_layers, runner, tree))
    return ModelCapabilities(layers._replace(has_experts=has_experts), output_layer_type, is_capturable)


@torch.no_grad()
def probe_classifier(
    classifier: TransformersModel, compute_last_logits: Callable[[ForwardRunner, list[np.ndarray]], Tensor]
) -> ModelLayers:
    """Return the layers if a prefix tree reproduces the classifier's logits at each row's end, else none."""
    if not are_patches_enabled():
        return ModelLayers()
    if reason := _find_unsupported_feature(classifier.config):
        return ModelLayers(plain_reason=reason)
    runner = ForwardRunner(classifier, torch.float32)
    config = classifier.config.get_text_config()
    with _compute_in_float32(classifier):
        for trial_rows in _build_trial_rows(config):
            rows = [row[row != config.pad_token_id] for row in trial_rows]
            with _configure_for_comparison(classifier):
                outputs = [runner(torch.from_numpy(row)[None].to(runner.device)).logits for row in rows]
                expected = torch.stack([logits.view(-1, logits.shape[-1])[-1] for logits in outputs])
                reason = _find_mismatch(expected, partial(compute_last_logits, runner, rows))
            if expected.std() == 0:  # Such logits would match any attention.
                reason = "its head returns a constant, so the prefix tree cannot be checked"
            if not reason:
                return _record_layers(runner, PrefixTree(rows, runner.device))
    return ModelLayers(plain_reason=reason)


@contextmanager
def _configure_for_comparison(model: TransformersModel) -> Iterator[None]:
    """Use exact kernels, and shorten attention chunks and query scaling so that they affect the trial rows."""
    with (
        use_torch_kernels(),
        override_attribute([model.config.get_text_config()], "attention_chunk_size", 4),
        override_attribute(model.modules(), "floor_scale", 2),
    ):
        yield


@contextmanager
def _compute_in_float32(model: TransformersModel) -> Iterator[None]:
    """A worker's lazy weights are not read: what the probe detects depends only on the architecture."""
    with use_placeholder_weights(model):
        is_half = any(tensor.dtype in _HALF_DTYPES for tensor in (*model.parameters(), *model.buffers()))
        with _Float32Mode() if is_half else nullcontext():
            yield


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF_DTYPES else tensor


def _record_layers(runner: ForwardRunner, tree: PrefixTree) -> ModelLayers:
    """Return the layers that call a replaced kernel, or a `plain_reason` if a recurrent layer bypasses them."""
    attention_layers: list[AttentionSpec] = []
    states: list[StateSpec] = []
    keys: list[Tensor] = []

    def record_attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        kv_source = next((index for index, other in enumerate(keys) if other.data_ptr() == key.data_ptr()), None)
        keys.append(key)
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        attention_layers.append(AttentionSpec(*sizes, params._replace(sinks=None), params.sinks is not None, kv_source))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def record_recurrence(inputs: RecurrentInputs) -> Tensor:
        states.append(inputs.get_spec())
        return inputs.values

    recurrence = record_recurrence if runner.is_recurrent else None
    runner(tree.tokens[None], record_attention, recurrence=recurrence, position_ids=tree.positions[None])
    # A recurrence can contribute too little to the logits of a few tokens to cause a mismatch.
    layer_types = get_layer_types(runner.model.config.get_text_config())
    scan_count = sum(state.key_head_count > 0 for state in states)
    is_complete = scan_count >= sum(layer_type in SCAN_LAYER_TYPES for layer_type in layer_types)
    is_complete &= len(states) - scan_count >= layer_types.count("conv")
    layers = ModelLayers(tuple(attention_layers), tuple(states))
    return layers if is_complete and layers.supports_tree else ModelLayers(plain_reason=_UNKNOWN_KERNEL)


def _synchronizes_with_host(function: Callable[[], object]) -> bool:
    """Return whether `function` waits for a value from the GPU, as most mixtures of experts do to route tokens."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    # The warning's text is not a stable API. This check can go when torch gives the warning a category of its own.
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _build_trial_rows(config: PreTrainedConfig) -> list[np.ndarray]:
    """Return several sets of rows, of which one must match.

    A trained model can amplify rounding errors at one token, whereas an invalid optimization fails on all sets.
    """
    rows = np.array([[3, 5, 7, 9, 11, 4], [3, 5, 8, 6, 10, 12], [9, 4, 6, 3, 7, 5]])
    return [(rows + offset) % config.vocab_size for offset in (0, 400, 1000)]


def _find_unsupported_feature(config: PreTrainedConfig) -> str | None:
    """Return why the prefix tree is not even tested. A few tokens cannot expose layers that differ at long range."""
    layer_types = set(get_layer_types(config.get_text_config()))
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if unknown_types := layer_types - _SUPPORTED_LAYER_TYPES:
        return f"it has layers of the unsupported type {min(unknown_types)!r}"
    if {"sliding_attention", "chunked_attention"} <= layer_types:
        return "it combines sliding-window and chunked attention"
    return None


def _detect_output_layer_type(runner: ForwardRunner, tokens: Tensor, expected: Tensor) -> OutputLayerType:
    def compute_logits_separately() -> Tensor:
        return runner.compute_logits_from_hidden(runner.compute_hidden_states(tokens).flatten(0, 1))

    if not outputs_match(expected.flatten(0, 1), compute_logits_separately):
        return "opaque"
    large_hidden = 1000 * runner.compute_hidden_states(tokens)[0]  # A soft cap barely changes small logits.
    if not torch.equal(runner.compute_logits_from_hidden(large_hidden), runner.project(large_hidden[None])[0]):
        return "postprocessed"
    return "linear" if type(runner.output_layer) is torch.nn.Linear else "layer"


def outputs_match(expected: Tensor, compute_actual: Callable[[], Tensor], tolerance: float = _TOLERANCE) -> bool:
    """Return whether `compute_actual` succeeds, and is within `tolerance` standard deviations of `expected`."""
    return _find_mismatch(expected, compute_actual, tolerance) is None


def _find_mismatch(expected: Tensor, compute_actual: Callable[[], Tensor], tolerance: float = _TOLERANCE) -> str | None:
    """Return None if `outputs_match`, and otherwise the cause, as a `plain_reason`."""
    try:
        actual = compute_actual()
    except torch.OutOfMemoryError, MemoryError:
        raise
    except Exception as error:  # A model that does not support an optimization may fail in any way.
        logger.debug("An optimization failed on this model.", exc_info=True)
        return f"its forward pass fails on a prefix tree ({summarize_error(error)})"
    std = float(expected[expected.isfinite()].std())
    is_close = actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=tolerance * std)
    return None if is_close else _UNKNOWN_KERNEL
