"""Weight-only quantization with bitsandbytes, and matrix multiplication by a quantized weight.

The multiplication is one custom operator, so neither autograd nor `torch.compile` saves a dequantized weight. Inputs
are never quantized: LLM.int8() would make each token's output depend on the other tokens in its batch.
"""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmods.kernels.matmul import matmul
from rlmods.utils.errors import require_extra

QUANTIZATION_METHODS = ("nf4", "int8")
_BLOCK_SIZE = 64
_INT8_MAX = 127
_CHUNK_BLOCKS = 1024  # 256 KB of float32, which stay in a CPU's cache.


class QuantizedMatrix(NamedTuple):
    """A matrix of shape [row_count, column_count] in bitsandbytes' layout."""

    values: Tensor
    """int8 values of the matrix's shape, or two 4-bit codes per uint8."""
    scales: Tensor
    """The largest magnitude in each row (int8) or block: float32 viewed as int32, so that no cast can round it."""
    method: str
    """"int8", "nf4" or "fp4"."""
    row_count: int
    column_count: int
    block_size: int


@cache
def import_bitsandbytes() -> None:
    """Register the `torch.ops.bitsandbytes` operators, or raise `InputError` if the library is missing.

    On a CPU with AVX512-BF16, the import would download an unused kernel from the Hub through the package `kernels`.
    So that package is empty during the import, and the warning about it is dropped.
    """
    original_module = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "kernels" not in str(record.msg))
    try:
        with require_extra("quantization"):
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if original_module:
            sys.modules["kernels"] = original_module


def import_bitsandbytes_if_installed() -> None:
    """Call this before using peft, which would otherwise import bitsandbytes with the Hub request."""
    if find_spec("bitsandbytes"):
        import_bitsandbytes()


def count_quantized_bytes(row_count: int, column_count: int, method: str) -> int:
    """Return the size of the result of `quantize_matrix`."""
    value_count = row_count * column_count
    return value_count + 4 * row_count if method == "int8" else value_count // 2 + 4 * value_count // _BLOCK_SIZE


def quantize_matrix(matrix: Tensor, method: str) -> QuantizedMatrix:
    """Quantize `matrix` on its device. The result does not depend on the dtype that holds its values."""
    import_bitsandbytes()
    matrix = matrix.detach().float().contiguous()
    if method == "int8":
        scales = matrix.abs().amax(1)
        # The CUDA kernel takes only float16, whose range and precision suffice for normalized rows.
        normalized = matrix / scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
        values, *_ = torch.ops.bitsandbytes.int8_vectorwise_quant(normalized.half())
    elif method == "nf4" and matrix.is_cpu and matrix.numel() % _BLOCK_SIZE == 0:
        values, scales = _quantize_nf4_on_cpu(matrix)
    else:
        values, scales = torch.ops.bitsandbytes.quantize_4bit(matrix, _BLOCK_SIZE, method, torch.uint8)
    return QuantizedMatrix(values, scales.view(torch.int32), method, len(matrix), matrix.shape[1], _BLOCK_SIZE)


def _quantize_nf4_on_cpu(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result of bitsandbytes' `quantize_4bit`, whose CPU kernel runs a slower binary search per weight."""
    code = load_nf4_code(matrix.device)
    midpoints = ((code[:-1] + code[1:]) / 2).numpy()
    blocks = matrix.view(-1, _BLOCK_SIZE)
    scales = torch.maximum(blocks.amax(1), -blocks.amin(1)).abs()
    values = torch.empty(len(blocks), _BLOCK_SIZE // 2, dtype=torch.uint8)
    for start in range(0, len(blocks), _CHUNK_BLOCKS):
        chunk = slice(start, start + _CHUNK_BLOCKS)
        normalized = (blocks[chunk] * (1 / scales[chunk, None].clamp(min=1e-38))).numpy()
        codes = np.zeros(normalized.shape, np.uint8)
        for midpoint in midpoints:
            codes += (normalized > midpoint).view(np.uint8)
        values.numpy()[chunk] = 16 * codes[:, ::2] + codes[:, 1::2]
    return values.view(-1, 1), scales


@cache
def load_nf4_code(device: torch.device) -> Tensor:
    """Return the 16 values of NF4, in ascending order."""
    import_bitsandbytes()
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type("nf4", device).float()


def dequantize_matrix(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    values, scales, method, row_count, column_count, block_size = matrix
    scales = scales.view(torch.float32)
    if method == "int8":  # One kernel, without the float32 temporaries of bitsandbytes' operator.
        return torch.mul(values, scales[:, None] / _INT8_MAX, out=torch.empty_like(values, dtype=dtype))
    import_bitsandbytes()
    return torch.ops.bitsandbytes.dequantize_4bit(values, scales, block_size, method, (row_count, column_count), dtype)


@torch.library.custom_op("rlmods::quantized_linear", mutates_args=())
def quantized_linear(
    inputs: Tensor, values: Tensor, scales: Tensor, method: str, row_count: int, column_count: int, block_size: int
) -> Tensor:
    """Return `inputs @ matrix.T` in the dtype of `inputs`, for the fields of a `QuantizedMatrix`."""
    if inputs.is_cpu or method == "int8":
        matrix = QuantizedMatrix(values, scales, method, row_count, column_count, block_size)
        return matmul(inputs, dequantize_matrix(matrix, inputs.dtype)).contiguous()
    import_bitsandbytes()
    return torch.ops.bitsandbytes.gemm_4bit(  # For the few rows of a decode step, it dequantizes in registers.
        inputs.contiguous(), values, (row_count, column_count), scales.view(torch.float32), block_size, method
    )


@torch.library.custom_op("rlmods::quantized_linear_backward", mutates_args=())
def _compute_input_gradient(
    output_grad: Tensor, values: Tensor, scales: Tensor, method: str, row_count: int, column_count: int, block_size: int
) -> Tensor:
    matrix = QuantizedMatrix(values, scales, method, row_count, column_count, block_size)
    return matmul(output_grad, dequantize_matrix(matrix, output_grad.dtype).T).contiguous()


@quantized_linear.register_fake
def _allocate_output(inputs: Tensor, values: Tensor, scales: Tensor, method: str, row_count: int, *_: int) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], row_count)


@_compute_input_gradient.register_fake
def _allocate_gradient(
    output_grad: Tensor, values: Tensor, scales: Tensor, method: str, row_count: int, column_count: int, *_: int
) -> Tensor:
    return output_grad.new_empty(*output_grad.shape[:-1], column_count)


def _save_for_backward(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    _, values, scales, *ctx.layout = inputs
    ctx.save_for_backward(values, scales)


def _compute_gradients(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    return _compute_input_gradient(output_grad, *ctx.saved_tensors, *ctx.layout), *[None] * 6


quantized_linear.register_autograd(_compute_gradients, setup_context=_save_for_backward)
