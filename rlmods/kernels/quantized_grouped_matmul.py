"""The grouped matmul of quantized experts, whose matrices are consecutive row ranges of one `QuantizedMatrix`.

It is one custom operator, so neither autograd nor `torch.compile` saves a dequantized weight.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlmods.kernels.matmul import matmul
from rlmods.kernels.quantized_matmul import QuantizedMatrix, dequantize_matrix, quantize_matrix
from rlmods.kernels.selection import assert_close, summarize_error

QuantizedGroupedMatmul = Callable[[Tensor, QuantizedMatrix, Tensor, bool], Tensor]
"""Multiplies each range of `inputs` that the int32 `ends` delimit by its group's matrix, or by its transpose."""


def quantize_groups(matrices: Iterable[Tensor], method: str) -> QuantizedMatrix:
    """Quantize `matrices` one at a time, and concatenate their rows. Each must have a whole number of blocks."""
    groups = [quantize_matrix(matrix, method) for matrix in matrices]
    return groups[0]._replace(
        values=torch.cat([group.values for group in groups]),
        scales=torch.cat([group.scales for group in groups]),
        row_count=sum(group.row_count for group in groups),
    )


def select_group(matrix: QuantizedMatrix, index: int, group_count: int) -> QuantizedMatrix:
    """Return a view of one of the matrices that `quantize_groups` has concatenated."""
    return matrix._replace(
        values=matrix.values.unflatten(0, (group_count, -1))[index],
        scales=matrix.scales.unflatten(0, (group_count, -1))[index],
        row_count=matrix.row_count // group_count,
    )


def multiply_groups(inputs: Tensor, matrix: QuantizedMatrix, ends: Tensor, is_transposed: bool) -> Tensor:
    """The reference and the CPU kernel. It reads `ends` on the host, and dequantizes one group with rows at a time."""
    output = inputs.new_empty(len(inputs), matrix.row_count // len(ends) if is_transposed else matrix.column_count)
    for index, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            weight = dequantize_matrix(select_group(matrix, index, len(ends)), inputs.dtype)
            output[start:end] = matmul(inputs[start:end], weight if is_transposed else weight.T)
    return output


@cache
def select_kernel(device: torch.device, dtype: torch.dtype, method: str) -> QuantizedGroupedMatmul:
    """Return the Triton kernel on a GPU where it matches the reference, and otherwise the reference."""
    if device.type != "cuda":
        return multiply_groups
    try:
        from rlmods.kernels.gpu import quantized_grouped_matmul

        check_kernel(quantized_grouped_matmul.multiply_groups, device, dtype, method)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing compiler and an old GPU fail differently.
        cause = summarize_error(error)
        warnings.warn(
            f"The Triton kernel for {method} experts is disabled. The fallback is torch ({cause}).", stacklevel=1
        )
        return multiply_groups
    return quantized_grouped_matmul.multiply_groups


def check_kernel(kernel: QuantizedGroupedMatmul, device: torch.device, dtype: torch.dtype, method: str) -> None:
    """Compare `kernel` with the reference on both layouts, an empty group, and few and many rows."""
    generator = torch.Generator(device).manual_seed(0)
    matrix = quantize_groups(torch.randn(3, 136, 72, generator=generator, device=device), method)
    for ends, is_transposed in ([3, 3, 20], True), ([70, 70, 100], False):
        inputs = torch.randn(ends[-1], 72 if is_transposed else 136, generator=generator, device=device, dtype=dtype)
        arguments = inputs, matrix, torch.tensor(ends, dtype=torch.int32, device=device), is_transposed
        assert_close([kernel(*arguments)], [multiply_groups(*arguments)], dtype)


@torch.library.custom_op("rlmods::quantized_grouped_matmul", mutates_args=())
def quantized_grouped_matmul(
    inputs: Tensor,
    ends: Tensor,
    values: Tensor,
    scales: Tensor,
    method: str,
    row_count: int,
    column_count: int,
    block_size: int,
    is_transposed: bool,
) -> Tensor:
    """A differentiable `QuantizedGroupedMatmul` in the dtype of `inputs`, for the fields of a `QuantizedMatrix`."""
    matrix = QuantizedMatrix(values, scales, method, row_count, column_count, block_size)
    with torch.autocast(inputs.device.type, enabled=False):
        return select_kernel(inputs.device, inputs.dtype, method)(inputs, matrix, ends, is_transposed)


@quantized_grouped_matmul.register_fake
def _allocate_output(
    inputs: Tensor,
    ends: Tensor,
    values: Tensor,
    scales: Tensor,
    method: str,
    row_count: int,
    column_count: int,
    block_size: int,
    is_transposed: bool,
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], row_count // ends.shape[0] if is_transposed else column_count)


def _save_for_backward(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    _, ends, values, scales, *ctx.layout, ctx.is_transposed = inputs
    ctx.save_for_backward(ends, values, scales)


def _compute_gradients(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    return quantized_grouped_matmul(output_grad, *ctx.saved_tensors, *ctx.layout, not ctx.is_transposed), *[None] * 8


quantized_grouped_matmul.register_autograd(_compute_gradients, setup_context=_save_for_backward)
