"""The interfaces through which a weight sync reads a learner."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.protocols import LanguagePolicy


class WeightSource(Protocol):
    """The members of a learner that a weight updater uses, in the controller process."""

    @property
    def policy(self) -> nn.Module | LanguagePolicy: ...

    @property
    def version(self) -> int: ...

    def iter_weight_files(self, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]: ...

    def log_probs(self, batch: TensorDict) -> Tensor: ...

    def run_on_workers[T](self, function: Callable[..., T], *arguments: object) -> list[T]: ...

    def offload(self) -> None: ...


class LocalWeightSource(Protocol):
    """The learner of one rank, which `WeightSource.run_on_workers` passes to its function."""

    @property
    def policy(self) -> nn.Module: ...

    def iter_checkpoint_tensors(
        self, dtype: torch.dtype, shapes_only: bool = False
    ) -> Iterator[tuple[str, Tensor]]: ...

    def reload(self) -> None: ...
