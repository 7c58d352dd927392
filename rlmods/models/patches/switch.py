"""The environment variable `RLMODS_PATCHES`, which disables all patches."""

import os
from functools import cache
from typing import TYPE_CHECKING

# Private API: maps over the tensors of a `ModelOutput`. It can go when `torch.utils.pytree` is public.
from rlmods.utils.errors import InputError, check_choice

if TYPE_CHECKING:
    pass


@cache
def are_patches_enabled() -> bool:
    """Return False if `RLMODS_PATCHES=off`. The variable is read once per process."""
    value = os.environ.get("RLMODS_PATCHES") or "on"
    check_choice("RLMODS_PATCHES", value, ["on", "off"])
    return value == "on"


def check_patches_enabled(feature: str) -> None:
    """Raise `InputError` if patches are disabled. `feature` names what requires them."""
    if not are_patches_enabled():
        raise InputError(f"{feature} requires patching the model, but RLMODS_PATCHES=off. Unset RLMODS_PATCHES.")
