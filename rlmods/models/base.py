"""The base class of the wrappers of language models and classifiers."""

import ctypes
import platform
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from rlmods.core.batch import Key
from rlmods.core.batch_module import BatchModule
from rlmods.distributed.sequence_parallel import SequenceParallel
from rlmods.kernels.layer_specs import ModelLayers
from rlmods.kernels.matmul import has_cpu_bf16_kernels, is_large_cpu_weight
from rlmods.models.backend import Backend
from rlmods.models.device_defaults import get_default_precision
from rlmods.models.model_configs import get_context_length
from rlmods.models.patches import check_patches_enabled, use_sparse_gradient
from rlmods.models.quantization import check_not_fp8, convert_bitsandbytes_layers, save_base_quantization
from rlmods.models.runner import ForwardRunner
from rlmods.models.saving import export_model
from rlmods.models.trainable import has_adapter
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError, check_choice, check_context_length

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
"""By the value of `precision` or `save_dtype`."""
_M_TRIM_THRESHOLD = -1  # Parameter numbers of glibc's `mallopt`.
_M_MMAP_THRESHOLD = -3


class ModelWrapper(BatchModule):
    """A transformers or peft model as a TensorDict module, with float32 trainable weights and dropout off."""

    model_type: str
    """The model type: "causal", "seq2seq", "classifier" or "step_classifier"."""
    path: str
    """How rows are batched: "tree" packs them into a prefix tree, and "plain" pads them."""

    def __init__(
        self,
        model: TransformersModel,
        tokenizer: PreTrainedTokenizerBase | None,
        in_keys: Iterable[Key],
        out_key: Key,
        precision: str | None,
        gradient_checkpointing: bool | None,
        compile: bool,
        offload_activations: bool = False,
    ) -> None:
        super().__init__(in_keys, [out_key])
        check_not_fp8(model.config)
        if offload_activations and gradient_checkpointing is False:
            raise InputError("offload_activations=True requires gradient checkpointing, but it is set to False.")
        convert_bitsandbytes_layers(model)
        self.model = model
        self.tokenizer: PreTrainedTokenizerBase = tokenizer
        if getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels"):
            model.reset_kernels()  # Training runs in eval mode, and some Hub kernels for it have no backward pass.
        self.precision = precision or get_default_precision(model.device.type)
        check_choice("precision", self.precision, DTYPES)
        self.backend = Backend(model, self.compute_dtype, compile)
        self.offload_activations = offload_activations
        self.gradient_checkpointing = gradient_checkpointing
        """None lets a learner set it to True, once the activations of a pass do not fit in memory."""
        if gradient_checkpointing or offload_activations or _has_gradient_checkpointing(model):
            check_patches_enabled("gradient_checkpointing=True")
            self.gradient_checkpointing = True
        self.context_length = get_context_length(model.config)
        self.sequence_parallel: SequenceParallel | None = None
        self._accumulates_in_place = False
        self._are_weights_constant = False
        if model.device.type == "cpu":
            _disable_heap_trimming()
            if self.precision == "bf16" and not torch.cuda.is_available():  # A GPU worker loads on the host first.
                _warn_if_bf16_is_slow(model)

    def forward(self, batch: TensorDict, request: Iterable[Key] = ()) -> TensorDict:
        """Write the `out_keys`, and each key in `request` that a head provides, to `batch`. Return `batch`."""
        return self.write_outputs(batch, [*self.out_keys, *request])

    def write_outputs(self, batch: TensorDict, keys: Iterable[Key]) -> TensorDict:
        """Like `forward`, but compute only the outputs in `keys`."""
        raise NotImplementedError

    @contextmanager
    def accumulate_gradients(self, in_place: bool = True) -> Iterator[None]:
        """Enclose the forward and backward passes of one optimizer step, during which the weights must not change.

        With `in_place`, the backward pass adds to each `grad` without large temporaries. Every trainable weight must
        then already have a dense `grad`.
        """
        previous_flags = self._accumulates_in_place, self._are_weights_constant
        self._refresh_weights()
        self._accumulates_in_place = in_place
        self._are_weights_constant = True
        try:
            with use_sparse_gradient(self.model.get_input_embeddings(), in_place):
                yield
        finally:
            self._accumulates_in_place, self._are_weights_constant = previous_flags

    def save_pretrained(self, folder: str | Path, merge: bool = True, save_dtype: str | None = None) -> None:
        """Save the model and the tokenizer in a format that transformers loads without rlmods.

        Args:
            folder: The output directory.
            merge: Merge a LoRA adapter into the base weights. False saves only the adapter.
            save_dtype: "fp32", "bf16" or "fp16". Defaults to `precision`, or to "fp32" for an unmerged adapter.
        """
        saves_adapter = self.has_adapter and not merge
        save_dtype = save_dtype or ("fp32" if saves_adapter else self.precision)
        check_choice("save_dtype", save_dtype, DTYPES)
        conflicting_file = "config.json" if saves_adapter else "adapter_config.json"
        if Path(folder, conflicting_file).exists():
            raise InputError(
                f"folder={str(folder)!r} already contains {conflicting_file}, and a full model and an adapter cannot "
                "share a directory. Choose another directory."
            )
        export_model(self.model, Path(folder), DTYPES[save_dtype], merge)
        save_base_quantization(self.model, Path(folder))
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    @property
    def has_adapter(self) -> bool:
        """Whether the model is a peft model."""
        return has_adapter(self.model)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that `precision` names."""
        return DTYPES[self.precision]

    def describe_kernels(self) -> dict[str, str]:
        """Return `path`, `precision` and the implementation of each kernel, with the reason for any fallback."""
        return {"path": self.path, "precision": self.precision} | self.backend.describe()

    def release_device_memory(self) -> None:
        """Free the tensors that the next call can rebuild from the model's parameters."""
        self.backend.weights.release()
        self.release_kv_cache()

    def release_kv_cache(self) -> None:
        """Free the KV cache that an idle inference engine keeps for its CUDA graphs."""

    def _select_path(self, layers: ModelLayers) -> None:
        """Select the prefix tree if `layers` support it, and check the fast kernels now."""
        self.path = "tree" if layers.supports_tree else "plain"
        self.backend.set_layers(layers)

    def _refresh_weights(self) -> None:
        """Update the compute weights. Outside `accumulate_gradients`, the master weights may change at any time."""
        if not self._are_weights_constant:
            self.backend.weights.refresh()

    def _create_runner(self) -> ForwardRunner:
        self._refresh_weights()
        checkpointed = bool(self.gradient_checkpointing) and torch.is_grad_enabled()
        runner = ForwardRunner.for_training(self.backend, checkpointed, self._get_gradient_buffer)
        runner.offloads_activations = self.offload_activations
        runner.sequence_parallel = self.sequence_parallel
        return runner

    def _get_gradient_buffer(self, weight: Tensor) -> Tensor | None:
        """Return `weight.grad` if a kernel may add to it directly, which would bypass any gradient hooks."""
        # Private API: it can go when torch has a public way to list a tensor's hooks.
        has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
        return weight.grad if self._accumulates_in_place and not has_hooks else None

    def _read_tokens(self, batch: TensorDict, encoder_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the validated `tokens` and `attention_mask`. An encoder and a decoder each have a full context."""
        tokens = self.read(batch, "tokens").long()
        attention_mask = self.read(batch, "attention_mask").bool()
        if encoder_mask is None:
            sequence_masks = [attention_mask]
        else:
            sequence_masks = [attention_mask & encoder_mask, attention_mask & ~encoder_mask]
        max_length = max(int(mask.sum(1).max()) for mask in sequence_masks)
        self._check_tokens(tokens.cpu().numpy()[attention_mask.cpu().numpy()], max_length)
        return tokens, attention_mask

    def _check_tokens(self, tokens: np.ndarray, required_length: int) -> None:
        """Raise `InputError` for no `tokens`, an id outside the vocabulary, or a length that exceeds the context."""
        check_context_length(len(tokens), required_length, self.context_length)
        vocabulary_size = self.model.get_input_embeddings().weight.shape[0]
        invalid_ids = tokens[(tokens < 0) | (tokens >= vocabulary_size)]
        if len(invalid_ids):
            raise InputError(
                f"Token {int(invalid_ids[0])} is outside the model's vocabulary of {vocabulary_size} ids. "
                "Check that the tokenizer belongs to this model."
            )


def find_wrappers(module: nn.Module) -> list[ModelWrapper]:
    """Return all wrappers among `module` and its submodules."""
    return [submodule for submodule in module.modules() if isinstance(submodule, ModelWrapper)]


@cache
def _disable_heap_trimming() -> None:
    """Stop glibc from returning each large tensor's memory to the system, which makes the next one page-fault."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)


def _warn_if_bf16_is_slow(model: nn.Module) -> None:
    if any(map(is_large_cpu_weight, model.parameters())) and not has_cpu_bf16_kernels():
        warnings.warn("This CPU has no bf16 kernels, so precision='fp32' would be over ten times faster.", stacklevel=4)


def _has_gradient_checkpointing(model: nn.Module) -> bool:
    return any(vars(module).get("gradient_checkpointing") is True for module in model.modules())
