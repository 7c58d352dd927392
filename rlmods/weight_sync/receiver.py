"""The base class of samplers that receive weights from another process."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.sampler import Sampler
from rlmods.weight_sync.checksums import WeightChecksums
from rlmods.weight_sync.remote_files import RemoteFile
from rlmods.weight_sync.vllm_worker import WeightSyncExtension

BUCKET_BYTES = 2**28
"""The maximum size of one message of a sync, unless a single tensor is larger."""


class WeightReceiver(Sampler):
    """The sampler's side of a weight sync.

    A `WeightUpdater` calls `pause`, sends the weights, and calls `commit`, `compute_replica_log_probs`,
    `find_weight_mismatches` and `resume`.
    """

    precision: str
    weight_format: str = "wrapper"
    """What a sync sends. "wrapper": the trainable weights, under the wrapper's names. "checkpoint": all weights, under
    their names on the hub. "adapter": a LoRA adapter in PEFT's format."""
    transfer: str = "files"
    """The name of a registered `WeightSender`."""
    resync: Callable[[], None] | None = None
    """A function that repeats the last sync."""
    is_remote = False
    """Whether a pickled copy in another process reaches the same engines."""
    _staging_dir: TemporaryDirectory[str] | None = None
    _is_verified = True

    def pause(self) -> None:
        """Begin a sync. A subclass also blocks requests, unless its weights can change between decoding steps."""
        self._staging_dir = None

    def receive(self, name: str, content: bytes) -> None:
        """Stage one file on disk until `commit`, so that an interrupted sync changes no weight."""
        self._staging_dir = self._staging_dir or TemporaryDirectory(prefix="rlmods-weights-")
        Path(self._staging_dir.name, name).write_bytes(content)

    def receive_remote(self, name: str, file: RemoteFile) -> None:
        """Fetch `file` in each process that holds the sampler's weights, and stage it as `receive` does."""
        self.receive(name, file.fetch_content())

    def commit(self, version: int) -> None:
        """Load the staged files, and set the policy version of subsequent tokens."""
        staging_dir = self._staging_dir
        self._staging_dir = None
        self._load_staged_weights(staging_dir)
        self.version = version

    def compute_replica_log_probs(self, batch: TensorDict) -> list[Tensor]:
        """Return each replica's `log_probs(batch)`. This also works while the sampler is paused."""
        return [self.log_probs(batch)]

    def find_weight_mismatches(self, expected: WeightChecksums) -> list[str]:
        """Name the weights whose checksums differ from `expected`. Without an override, only log-probs are verified."""
        return []

    def resume(self, verified: bool = True) -> None:
        """End a sync. With `verified=False`, requests raise `RuntimeError` until another sync succeeds."""
        self._is_verified = verified

    def check_verified(self) -> None:
        """Raise `RuntimeError` if the last sync failed."""
        if not self._is_verified:
            raise RuntimeError(
                "The sampler's weights are unverified, because its last sync failed. "
                "Call collector.update_weights(learner) before sampling."
            )

    @abstractmethod
    def log_probs(self, batch: TensorDict) -> Tensor:
        """Return the log-probs [B, T] of the action tokens, without gradient."""

    def run_on_engine_workers[*Args, R](
        self, method: Callable[[WeightSyncExtension, *Args], R], *args: *Args
    ) -> list[R]:
        """Call `method` on each of vLLM's workers, and return the results."""
        raise NotImplementedError(f"{type(self).__name__} has no vLLM workers.")

    def get_membership(self) -> Hashable:
        """Return a value that changes when the set of receiving processes does, which invalidates a connection."""
        return id(self)

    def get_host_address(self) -> str:
        """Return the IP address at which the receiving processes can reach the calling process."""
        return "127.0.0.1"

    def _load_staged_weights(self, staging_dir: TemporaryDirectory[str] | None) -> None:
        """Load the files in `staging_dir`, which is deleted with its last reference. It is None if no file was sent."""
        raise NotImplementedError(f"{type(self).__name__} must override _load_staged_weights or commit.")


def get_transfer_dtype(sampler: WeightReceiver) -> torch.dtype:
    """Return the dtype in which checkpoint weights are sent. An fp8 engine quantizes bf16 weights itself."""
    return {"fp32": torch.float32, "fp16": torch.float16}.get(sampler.precision, torch.bfloat16)
