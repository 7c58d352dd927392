"""The interface of a weight transport, the registry of transports, and the file transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from rlmods.utils.errors import WorkerLost, check_choice
from rlmods.weight_sync.receiver import WeightReceiver, get_transfer_dtype
from rlmods.weight_sync.remote_files import RemoteFileLost, RemoteFileSource
from rlmods.weight_sync.source import WeightSource


class WeightSender(ABC):
    """A transport that delivers a learner's weights to a paused sampler. Each sync uses a new instance."""

    vllm_backend: ClassVar[str | None] = None
    """The transfer engine that vLLM must start with, if the transport uses one."""
    shares_gpu: ClassVar[bool] = False
    """Whether the learner is on the sampler's GPUs, so that vLLM must leave memory for it."""

    @classmethod
    def is_available(cls, weight_format: str) -> bool:
        """Return whether this machine can send `weight_format` by this transport. If not, files are sent."""
        return cls.vllm_backend is None or (torch.cuda.is_available() and weight_format == "checkpoint")

    @abstractmethod
    def send(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        """Deliver the weights. The updater calls `sampler.commit` afterwards."""


SENDERS: dict[str, type[WeightSender]] = {}
"""The sender class of each value of `transfer`."""


def register_sender[S: type[WeightSender]](transfer: str) -> Callable[[S], S]:
    """Return a class decorator that registers a sender under the name `transfer`."""

    def register_class(sender_class: S) -> S:
        SENDERS[transfer] = sender_class
        return sender_class

    return register_class


def get_sender_class(transfer: str) -> type[WeightSender]:
    """Return the sender class named `transfer`, or raise `InputError`."""
    check_choice("transfer", transfer, SENDERS)
    return SENDERS[transfer]


def resolve_transfer(transfer: str, weight_format: str) -> str:
    """Return `transfer` if it is available for `weight_format`, and otherwise "files"."""
    return transfer if get_sender_class(transfer).is_available(weight_format) else "files"


@register_sender("files")
class FileSender(WeightSender):
    """Send safetensors files, one at a time, for any device placement. Replicas fetch them from a remote learner."""

    def send(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        dtype = get_transfer_dtype(sampler)
        if not isinstance(learner, RemoteFileSource):
            for name, content in learner.iter_weight_files(sampler.weight_format, dtype):
                sampler.receive(name, content)
            return
        try:
            for name, file in learner.iter_remote_files(sampler.weight_format, dtype):
                sampler.receive_remote(name, file)
        except RemoteFileLost as error:
            learner.run_on_workers(id)  # Raises `LearnerLost` if a worker has died. Otherwise the sync is retried.
            raise WorkerLost(str(error)) from error
