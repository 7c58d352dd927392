"""The weight updaters, which run a sync from a learner to a sampler."""

from contextlib import suppress
from functools import partial
from typing import cast

from torch import nn

from rlmods.core.sampler import Sampler
from rlmods.models.base import ModelWrapper
from rlmods.utils.errors import WorkerLost
from rlmods.weight_sync.colocation import Colocation
from rlmods.weight_sync.receiver import WeightReceiver
from rlmods.weight_sync.senders import FileSender, WeightSender, get_sender_class
from rlmods.weight_sync.source import WeightSource
from rlmods.weight_sync.verification import SyncVerifier

_MAX_RETRIES = 2


class WeightUpdater:
    """A callable that syncs a learner's weights and policy version to a sampler.

    A sampler that is the learner's policy only gets the new version. Another one in the same process gets a copy of
    the weights. Between processes the weights are sent in buckets, and verified by checksums and log-probs.

    Args:
        sampler: The sampler to update.
        share_devices: Whether the sampler and the learner are colocated. If so, a sync offloads the learner.

    Attributes:
        gap: The largest absolute log-prob difference in the last successful verification, or None if there was none.

    Example:
        >>> from functools import partial
        >>> import torch
        >>> from rlmods import Learner
        >>> from rlmods.collectors import WeightUpdater
        >>> from rlmods.objectives import GRPOLoss
        >>> from rlmods.testing import random_batch, tiny_policy
        >>> learner = Learner(tiny_policy(), GRPOLoss(), partial(torch.optim.SGD, lr=0.1))
        >>> metrics = learner.step(random_batch())
        >>> sampler = tiny_policy(seed=1)
        >>> WeightUpdater(sampler)(learner)
        >>> sampler.version, torch.equal(sampler.model.lm_head.weight, learner.policy.model.lm_head.weight)
        (1, True)
    """

    def __init__(self, sampler: Sampler, share_devices: bool = False) -> None:
        self.sampler = sampler
        self.share_devices = share_devices
        self.gap: float | None = None

    def __call__(self, learner: WeightSource) -> None:
        """Sync the weights of `learner`. If that fails, the sampler rejects requests until a sync succeeds."""
        sampler = self.sampler
        is_same_process = isinstance(learner.policy, nn.Module) and isinstance(sampler, ModelWrapper)
        if is_same_process or not isinstance(sampler, WeightReceiver):
            sampler.load_weights(cast("nn.Module", learner.policy))  # A custom sampler may accept policy metadata.
            sampler.version = learner.version
            return
        sampler.resync = partial(self, learner)
        verified = False
        try:
            self._sync_with_retries(sampler, learner)
            verified = True
        finally:
            sampler.resume(verified)

    def send(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        """Deliver the weights to the paused `sampler`, by the transport that `sampler.transfer` names."""
        self._create_sender(sampler).send(sampler, learner)

    def _create_sender(self, sampler: WeightReceiver) -> WeightSender:
        sender_class = get_sender_class(sampler.transfer)
        return FileSender() if sender_class.vllm_backend else sender_class()

    def _sync_with_retries(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        for _ in range(_MAX_RETRIES):
            with suppress(WorkerLost):
                return self._sync_weights(sampler, learner)
        return self._sync_weights(sampler, learner)

    def _sync_weights(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        colocation = Colocation(sampler, self.share_devices)
        sampler.pause()
        colocation.discard_sampler()
        verifier = SyncVerifier(sampler, learner)
        with colocation.activate_for_transfer(learner):
            self.send(sampler, learner)
            sampler.commit(learner.version)
        self.gap = verifier.verify_sampler()


class VLLMUpdater(WeightUpdater):
    """A `WeightUpdater` that also uses vLLM's CUDA IPC and NCCL engines, where its base class sends files.

    A `Collector` uses it by default for `VLLMWrapper` and `AsyncVLLM`. On a CPU, and for an adapter, it sends files.

    Args:
        sampler: The sampler to update. Its `transfer` selects the transport.
        share_devices: Whether the sampler and the learner are colocated. If so, a sync offloads the learner.

    Example:
        >>> import torch
        >>> from rlmods import Learner, TransformersWrapper, VLLMWrapper
        >>> from rlmods.collectors import VLLMUpdater
        >>> from rlmods.objectives import GRPOLoss
        >>> from rlmods.testing import tiny_model, tiny_tokenizer
        >>> policy = TransformersWrapper(tiny_model(hidden_size=128), tiny_tokenizer())
        >>> policy.save_pretrained("tiny")
        >>> with VLLMWrapper("tiny", precision="fp32", cache_gb=0.05) as sampler:
        ...     updater = VLLMUpdater(sampler)
        ...     updater(Learner(policy, GRPOLoss(), torch.optim.SGD))
        >>> updater.gap < 1e-3
        True
    """

    def _create_sender(self, sampler: WeightReceiver) -> WeightSender:
        return get_sender_class(sampler.transfer)()


def create_updater(sampler: Sampler, share_devices: bool) -> WeightUpdater:
    """Return the default updater for `sampler`."""
    is_vllm = isinstance(sampler, WeightReceiver) and sampler.weight_format != "wrapper"
    return (VLLMUpdater if is_vllm else WeightUpdater)(sampler, share_devices)


def update_local_replica(replica: Sampler, sampler: Sampler) -> None:
    """Copy the weights and the version of `sampler` to the result of its `create_replica()`."""
    if replica is not sampler:
        replica.load_weights(cast("nn.Module", sampler))  # Only a module creates a replica other than itself.
        replica.version = sampler.version
