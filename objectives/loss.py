"""The interface between a learner and a loss, and weighted sums of losses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key
from rlmods.core.batch_module import BatchModule
from rlmods.utils.errors import InputError, check_choice
from rlmods.utils.interfaces import check_renamed_members

type LogRatioFunction = Callable[[TensorDict], Tensor]
"""Maps any batch to the policy's log-probs minus those of the reference model, [B, T], without gradient."""


class Loss(BatchModule):
    """Base class of losses. A call returns a TensorDict with the scalar `loss` and scalar metrics.

    A learner sums `counts` over the whole optimizer step, and passes the sums as `totals` with each micro-batch.
    `compute` divides by them, so the micro-batches' results add up to the result for the unsplit batch.

    Losses support `+`, `-` and multiplication by a number, which return a `SumLoss`.

    Args:
        in_keys: The batch keys that the loss requires.
        optional_keys: The keys that it reads if the batch has them.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import Loss
        >>> class SequenceNLL(Loss):
        ...     def compute(self, batch, totals):
        ...         return {"loss": -self.read(batch, "log_probs").sum() / totals["rows"]}
        >>> batch = make_batch([[1], [1]], [[2], [3]], log_probs=[[0.0, -1.0], [0.0, -3.0]])
        >>> SequenceNLL(["log_probs"])(batch)["loss"].item()
        2.0
    """

    name = "loss"
    """The name under which a `SumLoss` logs this loss."""
    together: Key | None = None
    """Rows that have the same value under this key are assigned to the same micro-batch."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_renamed_members(cls, active_rows="get_active_rows")

    def __init__(self, in_keys: Iterable[Key], optional_keys: Iterable[Key] = ()) -> None:
        super().__init__(in_keys, ["loss"], optional_keys)

    def forward(self, batch: TensorDict, totals: TensorDict | None = None) -> TensorDict:
        """Return the result of `compute` as a TensorDict. `totals` defaults to `counts(batch)`."""
        return TensorDict(self.compute(batch, self.counts(batch) if totals is None else totals))

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        """Return `loss` and metrics, each as a sum over `batch` divided by a count from `totals`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(batch, totals).")

    def counts(self, batch: TensorDict) -> TensorDict:
        """Return the denominators for `batch`. They must not depend on the policy's outputs."""
        return TensorDict(rows=len(batch))

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        """Return a [B] mask of the rows that can contribute to the loss. A learner skips the other rows."""
        return torch.ones(len(batch), dtype=torch.bool)

    def write_auxiliary_scores(
        self, batch: TensorDict, compute_log_ratios: LogRatioFunction, context_length: int | None
    ) -> None:
        """Write keys that depend on sequences other than the rows of `batch`. `learner.score` calls this last."""

    def __add__(self, other: Loss | int) -> Loss:
        if isinstance(other, Loss):
            return SumLoss([*self._get_weighted_terms(), *other._get_weighted_terms()])
        return self if other == 0 else NotImplemented  # The built-in `sum` starts from 0.

    def __mul__(self, factor: float) -> Loss:
        return SumLoss([(factor * weight, term) for weight, term in self._get_weighted_terms()])

    def __sub__(self, other: Loss) -> Loss:
        return self + -1 * other

    __radd__ = __add__
    __rmul__ = __mul__

    def _get_weighted_terms(self) -> list[tuple[float, Loss]]:
        return [(1.0, self)]


class SumLoss(Loss):
    """A weighted sum of losses, usually built with `+` and `*`. Each term is logged unweighted, as `loss/<name>`.

    Args:
        terms: `(weight, loss)` pairs. A loss whose name is already in use gets its 1-based index as a suffix.

    Example:
        >>> from rlmods.objectives import GRPOLoss, SFTLoss
        >>> from rlmods.testing import random_batch
        >>> loss = GRPOLoss() + 0.1 * SFTLoss()
        >>> sorted(loss(random_batch()).keys())
        ['clip_ratio', 'loss', 'loss/policy', 'loss/sft']
    """

    def __init__(self, terms: Sequence[tuple[float, Loss]]) -> None:
        super().__init__([])
        self.terms = nn.ModuleList(term for _, term in terms)
        self._terms_by_name: dict[str, tuple[float, Loss]] = {}
        for index, (weight, term) in enumerate(terms, 1):
            name = f"{term.name}_{index}" if term.name in self._terms_by_name else term.name
            self._terms_by_name[name] = weight, term
        self._merge_term_keys()

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        for name, (weight, term) in self._terms_by_name.items():
            metrics = dict(term(batch, totals[name]).items())
            term_loss = metrics.pop("loss")
            result[f"loss/{name}"] = term_loss.detach()
            result["loss"] = result.get("loss", 0) + weight * term_loss
            result |= {f"{name}/{key}" if key in result else key: value for key, value in metrics.items()}
        return result

    def counts(self, batch: TensorDict) -> TensorDict:
        return TensorDict({name: term.counts(batch) for name, (_, term) in self._terms_by_name.items()})

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        return torch.stack([term.get_active_rows(batch).cpu() for term in self._get_terms()]).any(0)

    def write_auxiliary_scores(
        self, batch: TensorDict, compute_log_ratios: LogRatioFunction, context_length: int | None
    ) -> None:
        for term in self._get_terms():
            term.write_auxiliary_scores(batch, compute_log_ratios, context_length)

    def set_keys(self, **names: Key) -> Self:
        """Rename each key in every term that uses it."""
        terms = self._get_terms()
        for standard_name, name in names.items():
            check_choice("A key of these losses", standard_name, {key for term in terms for key in term._names})
            for term in terms:
                if standard_name in term._names:
                    term.set_keys(**{standard_name: name})
        self._merge_term_keys()
        return self

    def _merge_term_keys(self) -> None:
        """Derive `together`, `in_keys`, `optional_keys` and the key mapping from those of the terms."""
        terms = self._get_terms()
        grouping_keys = {term.together for term in terms} - {None}
        if grouping_keys == {"group_id", "episode_id"}:  # Every episode belongs to one group.
            grouping_keys = {"group_id"}
        if len(grouping_keys) > 1:
            raise InputError(f"The terms of a sum of losses must have the same `together` key, not {grouping_keys}.")
        self.together = next(iter(grouping_keys), None)
        self.in_keys = list(dict.fromkeys(key for term in terms for key in term.in_keys))
        self.optional_keys = list(dict.fromkeys(key for term in terms for key in term.optional_keys))
        self._names = {standard_name: name for term in reversed(terms) for standard_name, name in term._names.items()}

    def _get_terms(self) -> list[Loss]:
        return [term for _, term in self._terms_by_name.values()]

    def _get_weighted_terms(self) -> list[tuple[float, Loss]]:
        return list(self._terms_by_name.values())
