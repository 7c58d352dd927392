"""The interfaces between components. Importing this module does not import torch.

The protocols of heads are in `rlmods.models.heads`.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler
    from transformers import PreTrainedTokenizerBase

    from rlmods.objectives import Loss

type StateDict = dict[str, Any]
"""The saved state of a component: tensors and plain Python values, in nested containers."""

type SchedulerFactory = Callable[[Optimizer], LRScheduler]


@runtime_checkable
class Stateful(Protocol):
    """A component whose state is saved in checkpoints."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


@runtime_checkable
class FileSaver(Protocol):
    """A component that writes its checkpoint file itself, for example because its state is sharded."""

    def save_file(self, file: Path, /) -> None: ...


@runtime_checkable
class FileLoader(Protocol):
    """A component that reads its checkpoint file itself."""

    def load_file(self, file: Path, /) -> None: ...


@runtime_checkable
class UpdateListener(Protocol):
    """A submodule of a policy that the learner notifies after each optimizer step, such as a target network."""

    def after_update(self) -> None: ...


@runtime_checkable
class TeacherHead(Protocol):
    """A head that runs a frozen model which is not a submodule of the policy. The learner moves it between devices."""

    @property
    def teacher(self) -> nn.Module: ...


@runtime_checkable
class HasTokenizer(Protocol):
    """A model or sampler with a `tokenizer` attribute, which is None if it only handles token ids."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...


@runtime_checkable
class HasPrecision(Protocol):
    """A model or sampler that declares its compute dtype, such as "fp32" or "bf16"."""

    @property
    def precision(self) -> str: ...


@runtime_checkable
class LanguagePolicy(HasTokenizer, HasPrecision, Protocol):
    """What the controller knows of a language model, whether its weights are in this process or on workers."""

    @property
    def model_type(self) -> str:
        """One of "causal", "seq2seq", "classifier" and "step_classifier"."""

    @property
    def context_length(self) -> int | None: ...

    @property
    def has_adapter(self) -> bool: ...

    def save_pretrained(self, folder: str | Path, merge: bool = True, save_dtype: str | None = None) -> None: ...


class LearnerProtocol(Stateful, FileLoader, Protocol):
    """The interface of `Learner`, `CompiledLearner` and `RayLearner`. `Learner` documents each member."""

    @property
    def policy(self) -> nn.Module | LanguagePolicy:
        """The module, or its metadata if the weights are in other processes."""

    @property
    def loss(self) -> Loss: ...

    @property
    def version(self) -> int: ...

    @property
    def is_saveable(self) -> bool: ...

    def set_scheduler(self, scheduler: SchedulerFactory | None) -> None: ...

    def score(self, batch: TensorDict, updates: int | None = None) -> TensorDict: ...

    def step(self, batch: TensorDict) -> dict[str, float]: ...

    def measure(self, batches: Iterable[TensorDict]) -> dict[str, float]: ...

    def log_probs(self, batch: TensorDict) -> Tensor: ...

    def iter_weight_files(self, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]: ...

    def run_on_workers[T](self, function: Callable[..., T], *arguments: object) -> list[T]: ...

    def offload(self) -> None: ...

    def reload(self) -> None: ...

    def discard(self) -> None: ...
