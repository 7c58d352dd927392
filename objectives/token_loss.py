"""Losses that reduce one value per action token."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from inspect import isfunction, signature
from itertools import islice

from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Key
from rlmods.objectives.loss import Loss
from rlmods.objectives.reducers import Reducer, TokenMean
from rlmods.utils.errors import InputError
from rlmods.utils.interfaces import check_renamed_members


class ActionLoss(Loss):
    """Base class of the losses over action tokens. Rows whose `reward` is NaN are excluded.

    Args:
        in_keys: The batch keys that the loss requires besides `action_mask`.
        reducer: Reduces the token losses to a scalar. None selects `TokenMean()`.
        drop_truncated: Also exclude the rows whose `truncated` flag is set.
        optional_keys: The keys that the loss reads if the batch has them.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_renamed_members(cls, mask="_get_mask")

    def __init__(
        self, in_keys: Iterable[Key], reducer: Reducer | None, drop_truncated: bool, optional_keys: Iterable[Key] = ()
    ) -> None:
        mask_keys = ["action_mask", "truncated"] if drop_truncated else ["action_mask"]
        super().__init__([*in_keys, *mask_keys], ["reward", *optional_keys])
        self.reducer = reducer or TokenMean()
        self.drop_truncated = drop_truncated

    def counts(self, batch: TensorDict) -> TensorDict:
        mask = self._get_mask(batch)
        if not mask.any():
            warnings.warn("No token is left to train on: every row is empty, dropped or has no reward.", stacklevel=2)
        return TensorDict(tokens=mask.sum(), rows=mask.any(1).sum())

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        return self._get_mask(batch).any(1)

    def _get_mask(self, batch: TensorDict) -> Tensor:
        """Return a [B, T] mask of the tokens to train on."""
        mask = self.read(batch, "action_mask").bool()
        if (reward := self.read_optional(batch, "reward")) is not None:
            mask = mask & ~reward.isnan()[:, None]
        if self.drop_truncated:
            mask = mask & ~self.read(batch, "truncated")[:, None]
        return mask

    def _read_masked(self, batch: TensorDict, key: Key, mask: Tensor) -> Tensor:
        """Return `batch[key]` with zeros outside `mask`, so that those positions affect no value or gradient.

        A [B] tensor is broadcast to [B, T]. Floating-point values are converted to float32.
        """
        values = self.read(batch, key)
        if values.ndim == 1:
            values = values[:, None]
        if values.is_floating_point():
            values = values.float()
        broadcast_mask = mask.view(*mask.shape, *[1] * (values.ndim - 2))
        return values.where(broadcast_mask, values.new_zeros(()))


class TokenLoss(ActionLoss):
    """A loss defined by a function that returns one value per token.

    Args:
        fn: Maps the tensors under `in_keys` to losses [B, T]. Its inputs are zero outside the action tokens, and a
            [B] tensor is broadcast to [B, T].
        in_keys: The batch keys to pass to `fn`. They are matched by name if its first parameters have these names,
            and otherwise by position.
        name: The name under which a `SumLoss` logs this loss. Defaults to the name of `fn`.
        reducer: Reduces the token losses to a scalar. Defaults to `TokenMean()`.
        drop_truncated: Exclude the rows whose `truncated` flag is set.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import TokenLoss
        >>> loss = TokenLoss(lambda log_probs, reward: -reward * log_probs, ["log_probs", "reward"], name="reinforce")
        >>> batch = make_batch([[1]], [[2, 3]], log_probs=[[0.0, -1.0, -2.0]], reward=[2.0])
        >>> loss(batch)["loss"].item()
        3.0
    """

    def __init__(
        self,
        fn: Callable[..., Tensor],
        in_keys: Sequence[Key] = ("log_probs",),
        *,
        name: str | None = None,
        reducer: Reducer | None = None,
        drop_truncated: bool = False,
    ) -> None:
        super().__init__(in_keys, reducer, drop_truncated)
        self.fn = fn
        self.name = name or getattr(fn, "__name__", "token").replace("<lambda>", "token")
        self._argument_keys = _order_argument_keys(fn, in_keys)

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        mask = self._get_mask(batch)
        losses = self.fn(*(self._read_masked(batch, key, mask) for key in self._argument_keys))
        if losses.shape != mask.shape:
            raise InputError(
                f"The loss {self.name!r} must return one value per token, with shape {list(mask.shape)}, "
                f"not {list(losses.shape)}."
            )
        return {"loss": self.reducer(losses, mask, totals)}


def _order_argument_keys(fn: Callable[..., Tensor], in_keys: Sequence[Key]) -> list[Key]:
    """Return `in_keys` in the order of the first parameters of `fn` if the names match, and otherwise unchanged."""
    if isfunction(fn):
        parameter_names: list[Key] = list(islice(signature(fn).parameters, len(in_keys)))
        if set(parameter_names) == set(in_keys):
            return parameter_names
    return list(in_keys)
