"""Applies every patch of a model: `forward` methods, parameters, the attention implementation, hooks and classes.

Other modules build the replacements, and this package installs them. A context manager restores the model when it
exits, and a function named `install_*` patches it permanently.

`RLMODS_PATCHES=off` disables all patches, so that the model runs transformers' unmodified code. Patches that only save
time are then skipped, and a feature that requires a patch raises `InputError`. Changing the values or the
dtype of a parameter, as an optimizer or `swap_parameters` does, is not a patch.
"""

from rlmods.models.patches.forward_pass import Forward, Forwards, ModelPatches, WeightOverrides, get_parameter_table
from rlmods.models.patches.hooks import (
    override_attribute,
    record_inputs,
    transform_input,
    transform_output,
    use_sparse_gradient,
)
from rlmods.models.patches.permanent import install_attention_implementation, install_liger_kernels, install_subclass
from rlmods.models.patches.switch import are_patches_enabled, check_patches_enabled

__all__ = [
    "Forward",
    "Forwards",
    "ModelPatches",
    "WeightOverrides",
    "are_patches_enabled",
    "check_patches_enabled",
    "get_parameter_table",
    "install_attention_implementation",
    "install_liger_kernels",
    "install_subclass",
    "override_attribute",
    "record_inputs",
    "transform_input",
    "transform_output",
    "use_sparse_gradient",
]
