"""The patches that are installed for one forward pass: `forward` methods, parameters, attention and recurrences."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

# Private API: maps over the tensors of a `ModelOutput`. It can go when `torch.utils.pytree` is public.
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from rlmods.kernels.attention import AttentionFunction
from rlmods.models.attention import (
    ACTIVE_ATTENTION,
    ATTENTION_NAME,
    LayerAttention,
    disable_cudnn_attention,
    run_at_positions,
)
from rlmods.models.patches.switch import are_patches_enabled, check_patches_enabled
from rlmods.models.recurrence import REPLACED_FUNCTIONS, Kernel, build_dispatcher, has_recurrent_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from rlmods.models.types import TransformersModel

Forward = Callable[..., object]
Forwards = dict[nn.Module, Forward]
"""By module, the function that replaces its `forward`."""
WeightOverrides = dict[tuple[nn.Module, str], Tensor]
"""By module and parameter name, the tensor that replaces the parameter."""

_model_locks: WeakKeyDictionary[nn.Module, AbstractContextManager[object]] = WeakKeyDictionary()
_function_lock = threading.Lock()
_function_user_counts: Counter[ModuleType] = Counter()
_original_functions: dict[ModuleType, dict[str, Kernel]] = {}


class ModelPatches:
    """The replacement `forward` methods and parameters of one model, which are installed for one call at a time.

    Args:
        model: The model to patch.
        dtype: The dtype of the inputs of a replacement attention function.
    """

    def __init__(self, model: TransformersModel, dtype: torch.dtype) -> None:
        self.weights: WeightOverrides = {}
        self._model = model
        self._dtype = dtype
        self._text_config = model.config.get_text_config()
        self._forwards: Forwards = {}
        self._base_model_stubs: Forwards = {}
        self._kernel_modules: set[ModuleType] = set()
        if has_recurrent_layers(self._text_config):
            self._kernel_modules = {sys.modules[type(module).__module__] for module in model.modules()}
            self._kernel_modules = {module for module in self._kernel_modules if _find_functions(module)}
        self.position_forwards: Forwards = {}
        """For the attention modules that ignore `position_ids`. They need the argument `POSITION_OFFSETS_ARGUMENT`."""
        if getattr(self._text_config, "attn_temperature_tuning", False):
            modules = [module for module in model.modules() if vars(module).get("attn_temperature_tuning")]
            self.position_forwards = {module: partial(run_at_positions, module) for module in modules}

    def set_replacements(self, forwards: Forwards, weights: WeightOverrides) -> None:
        """Set what `apply` installs. These replacements only save time, so they are dropped if patches are off."""
        if are_patches_enabled():
            self._forwards = forwards
            self.weights = weights

    def get_lock(self) -> AbstractContextManager[object]:
        """Return the model's reentrant lock. A teacher may also serve as a judge, from another thread."""
        return _model_locks.setdefault(self._model, threading.RLock())

    @contextmanager
    def apply(
        self, attention: AttentionFunction | None = None, weights: WeightOverrides | None = None
    ) -> Iterator[None]:
        """Lock the model, and install the forwards, `attention` and `weights`, which default to all replacements."""
        with (
            self.get_lock(),
            _override_forwards(self._forwards),
            _override_weights(self.weights if weights is None else weights),
            _override_attention(self._text_config, attention, self._dtype) if attention else nullcontext(),
            _override_functions(self._kernel_modules) if self._kernel_modules else nullcontext(),
            _override_forwards(self.position_forwards) if attention and self.position_forwards else nullcontext(),
            disable_cudnn_attention(),
        ):
            yield

    def patch_layers(
        self,
        compiled_forwards: Forwards,
        attention: AttentionFunction | None,
        checkpointed: bool,
        offloads_inputs: bool,
        router_forwards: Forwards,
    ) -> AbstractContextManager[None]:
        """Within `apply`, replace the `forward` of the transformer layers by compiled or checkpointed versions.

        Transformers' own gradient checkpointing runs only in training mode, which also enables dropout. With
        `offloads_inputs`, the checkpoints are kept in host memory. `router_forwards` apply to this pass and to its
        recomputation.
        """
        if not checkpointed:
            return _override_forwards(compiled_forwards | router_forwards)
        check_patches_enabled("gradient_checkpointing=True")
        forwards: Forwards = {}
        for layer in self._model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                forward = partial(_run_with_forwards, router_forwards, compiled_forwards.get(layer, layer.forward))
                run_layer = partial(self._run_layer, layer, forward, attention)
                forwards[layer] = partial(_run_checkpointed, run_layer, offloads_inputs)
        return _override_forwards(forwards | router_forwards)

    def call_module(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """Call one submodule with its replacement `forward` and parameters."""
        with self.get_lock(), _override_weights(self._select_weights(module)):
            output = self._forwards.get(module, module)(inputs)
        assert isinstance(output, Tensor)
        return output

    @contextmanager
    def replace_forward(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Within the block, `apply` also replaces the `forward` of `module`."""
        check_patches_enabled("Running the output layer separately")
        previous_forwards = self._forwards
        self._forwards = {**previous_forwards, module: forward}
        try:
            yield
        finally:
            self._forwards = previous_forwards

    def record_base_model(self, model: PreTrainedModel) -> AbstractContextManager[object]:
        """Within the block, record the output of `model.base_model` for `skip_base_model`."""

        def record_output(base_model: nn.Module, _: object, output: object) -> None:
            detached_output = tree_map_only(Tensor, Tensor.detach, output)
            self._base_model_stubs[base_model] = lambda *_, **__: detached_output

        return nullcontext() if model.base_model is model else model.base_model.register_forward_hook(record_output)

    def skip_base_model(self) -> AbstractContextManager[None]:
        """Within the block, the base model returns its recorded output, if there is one, and runs no layer."""
        return _override_forwards(self._base_model_stubs)

    def _run_layer(
        self, layer: nn.Module, forward: Forward, attention: AttentionFunction | None, *args: object, **kwargs: object
    ) -> object:
        """Install the patches again, because the backward pass recomputes `layer` after the model's call has ended."""
        with self.apply(attention, self._select_weights(layer)):
            return forward(*args, **kwargs)

    def _select_weights(self, root: nn.Module) -> WeightOverrides:
        """Return the entries of `weights` for `root` and its submodules."""
        keys = [(module, name) for module in root.modules() for name in get_parameter_table(module)]
        return {key: self.weights[key] for key in keys if key in self.weights}


def _run_with_forwards(forwards: Forwards, function: Forward, /, *args: object, **kwargs: object) -> object:
    with _override_forwards(forwards):
        return function(*args, **kwargs)


def _run_checkpointed(run_layer: Forward, offloads_inputs: bool, /, *args: object, **kwargs: Any) -> object:
    """A checkpoint saves its positional tensors through the enclosing saved-tensor hooks, and nothing else."""
    with save_on_cpu(pin_memory=True) if offloads_inputs else nullcontext():
        return checkpoint(run_layer, *args, use_reentrant=False, **kwargs)


def get_parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the mutable table of the parameters that `module` holds directly."""
    # Private API: `setattr` rejects a plain tensor, and `torch.func.functional_call` patches only one call and resolves
    # every name each time. It can go when torch has a public context manager that swaps parameters.
    return module._parameters


@contextmanager
def _override_forwards(forwards: Forwards) -> Iterator[None]:
    previous_forwards = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous_forward in previous_forwards.items():
            if previous_forward is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = previous_forward


def _find_functions(module: ModuleType) -> dict[str, Kernel]:
    return {name: vars(module)[name] for name in REPLACED_FUNCTIONS if name in vars(module)}


@contextmanager
def _override_functions(modules: set[ModuleType]) -> Iterator[None]:
    """Replace the kernel functions of these Python modules by dispatchers, until the last thread has left the block."""
    with _function_lock:
        for module in modules - _original_functions.keys():
            _original_functions[module] = originals = _find_functions(module)
            vars(module).update({name: build_dispatcher(name, original) for name, original in originals.items()})
        _function_user_counts.update(modules)
    try:
        yield
    finally:
        with _function_lock:
            _function_user_counts.subtract(modules)
            for module in modules:
                if not _function_user_counts[module]:
                    vars(module).update(_original_functions.pop(module))


@contextmanager
def _override_weights(weights: WeightOverrides) -> Iterator[None]:
    # This runs for every parameter in every call, so it inlines `get_parameter_table`.
    previous_entries = [(module._parameters, name, module._parameters[name]) for module, name in weights]
    for (module, name), weight in weights.items():
        module._parameters[name] = weight  # type: ignore[assignment]
    try:
        yield
    finally:
        for table, name, parameter in previous_entries:
            table[name] = parameter


@contextmanager
def _override_attention(config: PreTrainedConfig, function: AttentionFunction, dtype: torch.dtype) -> Iterator[None]:
    """Within the block, the model with this `config` calls `function` for attention, on inputs of `dtype`."""
    check_patches_enabled("Prefix-tree attention")
    # Private API: the public `set_attn_implementation` visits and validates every submodule, which is too slow for each
    # decode step. It can go when transformers accepts the attention implementation as an argument of `forward`.
    previous_name = config._attn_implementation
    token = ACTIVE_ATTENTION.set(LayerAttention(function, dtype))
    config._attn_implementation = {"": ATTENTION_NAME}
    try:
        yield
    finally:
        config._attn_implementation = {"": previous_name}
        ACTIVE_ATTENTION.reset(token)
