"""Loads state dicts with `weights_only=True`, so that a checkpoint cannot execute code."""

from collections import Counter, defaultdict, deque
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import torch

from rlmods.utils.errors import InputError

_ALLOWED_TYPES = (Counter, defaultdict, deque, dict, list, set, int, float)


def load_state(file: Path | BinaryIO, name: str, mmap: bool = False) -> Any:
    """Load a state dict onto the CPU. `name` identifies its component in the error for an unsupported type."""
    try:
        with torch.serialization.safe_globals([*_ALLOWED_TYPES]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except UnpicklingError as error:
        raise build_serialization_error(name, error) from error


def build_serialization_error(name: str, error: Exception) -> InputError:
    """Return the `InputError` for a state dict that `torch.save` or `load_state` rejected with `error`."""
    lines = str(error).splitlines()
    cause_line = next((line for line in lines if "WeightsUnpickler error" in line), lines[0])
    cause = cause_line.split(". Please")[0].strip()
    return InputError(
        f"The state_dict of {name!r} must contain only tensors, numbers, strings, lists and dicts. {cause}"
    )
