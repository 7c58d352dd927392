"""Matrix multiplication by the faster of torch's and oneDNN's CPU kernels.

oneDNN's float32 matmul on packed weights beats torch's for the few rows of a decode step, and on some CPUs it is twice
as fast for any shape.

Private API: torch exposes these kernels only as the `torch.ops.mkldnn._*` operators, all uses of which are in this
file. They can go when `torch.nn.functional.linear` accepts packed weights and is as fast.
"""

import os
import platform
import timeit
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import channel_shuffle, linear

from rlmods.utils.errors import check_choice

_MIN_WEIGHT_SIZE = 2**16  # Below this, oneDNN's overhead per call outweighs its higher rate.
_MIN_SPEEDUP = 1.3  # A near tie must select the same kernel in every run, or a resumed run rounds differently.


@cache
def has_onednn() -> bool:
    """Return whether oneDNN's kernels may be used. `RLMODS_MATMUL` overrides the detection."""
    choice = os.environ.get("RLMODS_MATMUL", "auto")
    check_choice("RLMODS_MATMUL", choice, ["auto", "torch", "onednn"])
    if choice != "auto":
        return choice == "onednn"
    try:
        onednn_linear(torch.ones(2, 16), pack_weight(torch.ones(16, 16)))
    except AttributeError, RuntimeError:
        return False
    return platform.machine() in ("x86_64", "AMD64")


@cache
def is_onednn_faster() -> bool:
    """Return whether oneDNN is the faster kernel for many rows too."""
    if not has_onednn() or os.environ.get("RLMODS_MATMUL") == "onednn":
        return has_onednn()
    inputs = torch.ones(256, 512)
    weight = torch.ones(512, 512)
    calls = [partial(kernel, inputs, weight) for kernel in (linear, onednn_linear)]
    with torch.autocast("cpu", enabled=False):
        trials = [[timeit.timeit(call, number=1) for call in calls] for _ in range(20)]
    torch_seconds, onednn_seconds = map(min, zip(*trials, strict=True))
    return torch_seconds > _MIN_SPEEDUP * onednn_seconds


def has_cpu_bf16_kernels() -> bool:
    # Private API: it can go when torch has a public query for CPU bf16 support, like `torch.cuda.is_bf16_supported`.
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_large_cpu_weight(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= _MIN_WEIGHT_SIZE


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` with the faster kernel, without a gradient."""
    return (onednn_linear if _should_use_onednn(weight) else linear)(inputs, weight, bias)


def add_matmul_(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Compute `total += matmul(inputs, weight)`, without the temporary where the kernel allows."""
    if inputs.dtype != total.dtype or _should_use_onednn(weight):
        total += matmul(inputs, weight)
    else:
        total.addmm_(inputs, weight.T)


def add_mixed_matmul_(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Like `add_matmul_`, but cuBLAS accumulates a matmul of 16-bit inputs straight into a float32 `total`."""
    if total.is_cuda and inputs.dtype != total.dtype:
        torch.addmm(total, inputs, weight.T, out_dtype=total.dtype, out=total)
    else:
        add_matmul_(total, inputs, weight)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if inputs.ndim == 2 and not inputs.is_contiguous() and inputs.T.is_contiguous():
        inputs = _transpose(inputs.T)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def pack_weight(weight: Tensor) -> Tensor:
    """Return a copy of a float32 `weight` in oneDNN's layout for few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)


def _should_use_onednn(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and is_large_cpu_weight(weight) and is_onednn_faster()


def _transpose(matrix: Tensor) -> Tensor:
    """Return `matrix.T.contiguous()` by a channel shuffle, whose kernel is several times faster."""
    image = matrix.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return channel_shuffle(image, len(matrix)).view(matrix.T.shape)
