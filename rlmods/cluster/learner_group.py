"""The workers of a `RayLearner`, and the detection of their failures."""

import re
from collections.abc import Callable, Sequence
from typing import Concatenate

import ray
from ray import ObjectRef
from ray.exceptions import RayError, RayTaskError

from rlmods.cluster.actors import ActorGroup, DeviceAssignment
from rlmods.cluster.learner_worker import LearnerWorker, WorkerConfig
from rlmods.cluster.metadata import PolicyMetadata
from rlmods.cluster.remote_calls import call_remote, is_actor_failure, unwrap_error
from rlmods.utils.errors import InputError, LearnerLost

_FAILURE_GRACE_SECONDS = 5


class LearnerWorkerGroup:
    """The ranks of one process group. If one dies or hangs, all are terminated, and calls raise `LearnerLost`."""

    def __init__(
        self, world_size: int, config: WorkerConfig, colocate_with: Callable[[], Sequence[DeviceAssignment]] | None
    ) -> None:
        self.timeout = config.timeout
        self._world_size = world_size
        self._config = config
        self._actors = ActorGroup(world_size, config.device, "learner", colocate_with=colocate_with)

    @property
    def is_running(self) -> bool:
        return bool(self._actors.handles)

    def start(self) -> PolicyMetadata:
        """Start new workers, with the initial weights."""
        self._check_open()
        self._actors.start(LearnerWorker, lambda rank: (rank, self._world_size, self._config))
        self._actors.wait_until_started(self.timeout)
        reference = call_remote(self._actors.handles[0], LearnerWorker.bind_store_socket)
        self._wait_for_calls([reference])
        host, port = ray.get(reference)
        return self.call_workers(LearnerWorker.initialize, host, port)[0]

    def call_workers[**P, R](
        self, method: Callable[Concatenate[LearnerWorker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call `method` on every worker, and return the results in rank order."""
        self._check_open()
        if not self.is_running:
            raise LearnerLost("The learner's workers were lost. Load a checkpoint, or call recover() to start anew.")
        references = [call_remote(handle, method, *args, **kwargs) for handle in self._actors.handles]
        self._wait_for_calls(references)
        return ray.get(references)

    def close(self) -> None:
        self._actors.close()

    def _check_open(self) -> None:
        if self._actors.is_closed:
            raise InputError("This learner has been closed.")

    def _wait_for_calls(self, references: list[ObjectRef]) -> None:
        """Wait for all calls, but only until the first error: the other ranks may be blocked in a collective call."""
        pending = references
        try:
            while pending:
                finished, pending = ray.wait(pending, timeout=self.timeout)
                if not finished:
                    self._actors.kill()
                    raise LearnerLost(f"A learner worker has not responded within timeout={self.timeout} seconds.")
                ray.get(finished)
        except RayError as error:
            raise self._handle_error(error, references) from None

    def _handle_error(self, first_error: RayError, references: list[ObjectRef]) -> BaseException:
        """Terminate the workers unless all have returned from the call, and return the exception to raise."""
        finished, pending = ray.wait(references, num_returns=len(references), timeout=_FAILURE_GRACE_SECONDS)
        errors = [reference.future().exception() for reference in finished]
        failures = [error for error in errors if error and is_actor_failure(error)]
        # A collective call fails long before Ray detects that a node is down.
        if pending and isinstance(first_error, RayTaskError) and re.search("gloo|NCCL", str(first_error.cause)):
            failures.append(first_error)
        if pending or failures:
            self._actors.kill()
        return LearnerLost(f"A learner worker has died: {failures[0]}") if failures else unwrap_error(first_error)
