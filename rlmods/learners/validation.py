"""Checks of a learner's arguments, and of the checkpoints that it loads."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from rlmods.core.protocols import StateDict
from rlmods.models.trainable_state import check_same_shapes
from rlmods.objectives import Loss
from rlmods.utils.errors import InputError, check_at_least


def check_learner_arguments(loss: object, max_grad_norm: float | None, micro_batch_tokens: int | None) -> None:
    check_at_least(1, micro_batch_tokens=micro_batch_tokens)
    if max_grad_norm is not None and max_grad_norm <= 0:
        raise InputError(f"max_grad_norm must be above 0, not {max_grad_norm}. None disables clipping.")
    if not isinstance(loss, Loss):
        raise InputError(f"The loss must be a Loss object, such as GRPOLoss() or TokenLoss(fn), not {loss!r:.100}.")


def check_trainable_weights(weights: Collection[nn.Parameter]) -> None:
    if not weights:
        raise InputError("The policy has no weight that requires a gradient.")
    if any(weight.dtype.itemsize < 4 for weight in weights):
        raise InputError("Small updates are rounded away in 16-bit weights. Call .float() on the policy.")


def check_checkpoint(
    state: StateDict, weights: Mapping[str, Tensor], frozen_checksum: int, needs_reference: bool
) -> None:
    """Raise `InputError` unless a learner with these trainable `weights` and frozen weights can load `state`."""
    if needs_reference and not state["reference"]:
        raise InputError("The checkpoint holds no reference, which this learner needs.")
    if state["frozen"] != frozen_checksum:
        raise InputError("The checkpoint is of another model: the frozen weights that it was trained on differ.")
    check_same_shapes(weights, state["weights"])
