"""A learner's FLOPs and peak memory. Call these functions through `run_on_workers`, where the weights are."""

import resource
import sys
import timeit
from functools import cache
from typing import NamedTuple

import torch

from rlmods.kernels.matmul import matmul
from rlmods.learners.learner import Learner
from rlmods.models.base import find_wrappers
from rlmods.models.cost import TokenCost


class DeviceUsage(NamedTuple):
    training_flops: float
    """The floating-point operations of all forward and backward passes since the last call."""
    peak_flops: float
    """The measured matmul throughput, in floating-point operations per second."""
    peak_bytes: int
    kernels: dict[str, str]


def pop_device_usage(learner: Learner) -> DeviceUsage:
    """Return the usage of the learner's device, and reset the count of operations."""
    wrappers = find_wrappers(learner.policy)
    training_flops = 0.0
    for wrapper in wrappers:
        training_flops += wrapper.backend.trained_token_count * TokenCost.calculate(wrapper.model).training_flops
        wrapper.backend.trained_token_count = 0
    peak_flops = measure_peak_flops(learner.device, wrappers[0].compute_dtype)
    return DeviceUsage(training_flops, peak_flops, get_peak_bytes(learner.device), wrappers[0].describe_kernels())


def get_peak_bytes(device: torch.device) -> int:
    """Return the peak since the process started: of torch's allocations on a GPU, else of the resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the operations per second of the fastest of a few large matmuls."""
    size = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256  # A CPU may emulate bf16.
    generator = torch.Generator(device).manual_seed(0)
    inputs, weight = torch.randn(2, size, size, generator=generator, device=device, dtype=dtype)
    seconds = timeit.repeat(lambda: float(matmul(inputs, weight)[0, 0]), number=1, repeat=5)
    return 2 * size**3 / min(seconds)
