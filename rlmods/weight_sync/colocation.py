"""Colocation of a sampler and a learner: they use the same devices, and the idle one is offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlmods.core.sampler import Sampler
from rlmods.utils.errors import WorkerLost
from rlmods.weight_sync.source import WeightSource

_COLOCATED_GPU_MEMORY_UTILIZATION = 0.6


class Colocation:
    """Decide when a colocated sampler and learner release their device memory.

    In each step, the sampler's weights are discarded after sampling, and the learner is offloaded once it has sent new
    ones. An offloaded component reloads itself on its next use.

    Args:
        sampler: The sampler on the learner's devices.
        enabled: The value of `share_devices`. If false, neither component is ever offloaded.
    """

    def __init__(self, sampler: Sampler, enabled: bool) -> None:
        self.sampler = sampler
        self.enabled = enabled

    def discard_sampler(self) -> None:
        """Release the sampler's device memory without keeping its weights. It needs a sync before its next request."""
        if self.enabled:
            self.sampler.discard()

    def finish_sampling(self) -> None:
        """Discard the sampler after a batch. A lost replica is ignored, because the next sync waits for its restart."""
        with suppress(WorkerLost):
            self.discard_sampler()

    @contextmanager
    def activate_learner(self, learner: WeightSource) -> Iterator[None]:
        """Give the devices to `learner` for work that no sync follows, such as saving. Sampler weights are kept."""
        if self.enabled:
            self.sampler.offload()
        yield
        self._offload_learner(learner)

    @contextmanager
    def activate_for_transfer(self, learner: WeightSource) -> Iterator[None]:
        """Keep both models' weights on the devices during the block. Then allocate the sampler's KV cache."""
        self.sampler.reload(cache=False)
        yield
        self._offload_learner(learner)
        self.sampler.reload()

    def _offload_learner(self, learner: WeightSource) -> None:
        if self.enabled:
            learner.offload()


def get_colocated_vllm_options(uses_gpus: bool) -> dict[str, str | float]:
    """Return the options of a `VLLMWrapper` that is colocated with its learner."""
    options: dict[str, str | float] = {"transfer": "ipc"}
    if uses_gpus:
        options["gpu_memory_utilization"] = _COLOCATED_GPU_MEMORY_UTILIZATION
    return options
