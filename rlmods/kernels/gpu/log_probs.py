"""The softmax of the output head as two Triton kernels. Each reads 16-bit logits once and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def logsumexp_kernel(logits_ptr, temperature_ptr, output_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * width
    scale = 1.0 / tl.load(temperature_ptr + row)
    running_max = tl.full([], -1e30, tl.float32)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + columns, mask=columns < width, other=float("-inf")).to(tl.float32) * scale
        new_max = tl.maximum(running_max, tl.max(logits))
        sums = sums * tl.exp(running_max - new_max) + tl.exp(logits - new_max)
        running_max = new_max
    tl.store(output_ptr + row, running_max + tl.log(tl.sum(sums)))


@triton.jit
def logit_gradient_kernel(
    logits_ptr, temperature_ptr, logsumexp_ptr, targets_ptr, log_prob_grad_ptr, width, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * width
    scale = 1.0 / tl.load(temperature_ptr + row)
    logsumexp, target = tl.load(logsumexp_ptr + row), tl.load(targets_ptr + row)
    factor = tl.load(log_prob_grad_ptr + row) * scale
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + columns, mask=columns < width, other=float("-inf")).to(tl.float32) * scale
        gradient = factor * (tl.where(columns == target, 1.0, 0.0) - tl.exp(logits - logsumexp))
        tl.store(row_ptr + columns, gradient, mask=columns < width)


class FusedSoftmax:
    """See `rlmods.kernels.log_probs.Softmax`. `logits` must be contiguous."""

    def compute_logsumexp(self, logits: Tensor, temperature: Tensor) -> Tensor:
        output = logits.new_empty(len(logits), dtype=torch.float32)
        with torch.cuda.device_of(logits):
            logsumexp_kernel[len(logits),](logits, temperature, output, logits.shape[1], BLOCK=_BLOCK, num_warps=8)
        return output

    def compute_gradient_(
        self, logits: Tensor, temperature: Tensor, logsumexp: Tensor, targets: Tensor, log_prob_grad: Tensor
    ) -> Tensor:
        with torch.cuda.device_of(logits):
            logit_gradient_kernel[len(logits),](
                logits, temperature, logsumexp, targets, log_prob_grad, logits.shape[1], BLOCK=_BLOCK, num_warps=8
            )
        return logits
