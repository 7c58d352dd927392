"""Copies a policy's weights into the built-in sampler, and verifies them."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rlmods.utils.errors import InputError
from rlmods.weight_sync.checksums import WeightChecksums, compute_checksums

_HEAD_PREFIX = "head_modules."  # A head that the sampler lacks does not affect sampling.


def copy_policy_weights(model: nn.Module, policy: nn.Module) -> None:
    """Copy the weights of `policy`, or of its `model` if it has one, into `model`."""
    source = getattr(policy, "model", policy)  # The policy can be any module of the user's.
    if source is model:
        return
    model.load_state_dict(source.state_dict())
    if len(list(source.parameters())) > len(list(model.parameters())):
        raise InputError("The sampler is another model than the policy: it ties weights that the policy does not.")


def load_weight_files(state: Mapping[str, Tensor], directory: Path) -> None:
    """Copy the tensors of all safetensors files in `directory` into a wrapper's state dict, in place."""
    for file in directory.iterdir():
        for name, value in load_file(file).items():
            if name in state and state[name].shape == value.shape:
                state[name].copy_(value)
            elif not name.startswith(_HEAD_PREFIX):
                raise InputError(
                    f"The sampler is another model than the policy: {name} does not fit, "
                    f"because the sampler has no such weight of shape {list(value.shape)}."
                )


def find_state_mismatches(state: Mapping[str, Tensor], expected: WeightChecksums, dtype: torch.dtype) -> list[str]:
    """Return the names in `expected` whose tensor in a wrapper's state dict, rounded to `dtype`, is different."""
    actual = compute_checksums(((name, state[name]) for name in expected if name in state), dtype)
    required_names = [name for name in expected if name in state or not name.startswith(_HEAD_PREFIX)]
    return [name for name in required_names if actual.get(name) != expected[name]]
