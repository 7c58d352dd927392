"""Patches that stay in the model: module classes, attention implementations and Liger's kernels."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

# Private API: maps over the tensors of a `ModelOutput`. It can go when `torch.utils.pytree` is public.
from rlmods.models.patches.switch import are_patches_enabled, check_patches_enabled
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def install_subclass(
    module: nn.Module, subclass: type[nn.Module], attributes: Mapping[str, object], buffers: Mapping[str, Tensor]
) -> None:
    """Change the class of `module` to a faster `subclass`, and add its `attributes` and non-persistent `buffers`."""
    if are_patches_enabled():
        module.__class__ = subclass
        vars(module).update(attributes)
        for name, buffer in buffers.items():
            module.register_buffer(name, buffer, persistent=False)


def install_attention_implementation(model: PreTrainedModel, name: str) -> None:
    """Select one of transformers' attention implementations, such as "flash_attention_2"."""
    check_patches_enabled(f"The kernel {name!r}")
    model.set_attn_implementation(name)


def install_liger_kernels(model: PreTrainedModel) -> None:
    """Replace the RMSNorm and SwiGLU modules of `model` by Liger's kernels."""
    check_patches_enabled("The kernel 'liger'")
    from liger_kernel.transformers import monkey_patch

    model_type = model.config.model_type
    if model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise InputError(f"Liger has no kernels for model_type={model_type!r}. Remove 'liger' from kernels.")
    # Liger also patches the model's Python module, which would send the CPU tensors of later models to its kernels.
    module_globals = vars(sys.modules[type(model).__module__])
    original_globals = dict(module_globals)
    # Private API: Liger's public functions cover one model type each. It can go when Liger exports this dispatcher.
    # Its cross-entropy kernels stay off, because `FusedHead` already avoids materializing a batch's logits.
    monkey_patch._apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False, cross_entropy=False)
    module_globals.update(original_globals)
