"""A grouped matmul that dequantizes its weights in registers, and reads only those of the groups that have rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmods.kernels.gpu.grouped_tiles import locate_row_tile, plan_row_tiles
from rlmods.kernels.quantized_matmul import QuantizedMatrix, load_nf4_code

_COLUMN_BLOCK = 64
_DEPTH_BLOCK = 64


@triton.jit
def _dequantize_tile(
    values_ptr, scales_ptr, code_ptr, first_row, first_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr, IS_INT8: tl.constexpr,
):  # fmt: skip
    """Return a float32 tile of one matrix, [ROWS, COLUMNS], with zeros outside the matrix."""
    rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
    if IS_INT8:
        columns = (first_column + tl.arange(0, TILE_COLUMNS))[None, :]
        values = tl.load(values_ptr + rows * COLUMNS + columns, (rows < ROWS) & (columns < COLUMNS), other=0)
        tile = values.to(tl.float32) * (tl.load(scales_ptr + rows, rows < ROWS, other=0.0) / 127)
    else:  # A byte holds two adjacent codes, the first in its high bits.
        byte_columns = (first_column // 2 + tl.arange(0, TILE_COLUMNS // 2))[None, :]
        offsets = rows * (COLUMNS // 2) + byte_columns
        mask = (rows < ROWS) & (byte_columns < COLUMNS // 2)
        values = tl.load(values_ptr + offsets, mask, other=0).to(tl.int32)
        scales = tl.load(scales_ptr + offsets // (SCALE_BLOCK // 2), mask, other=0.0)
        tile = tl.interleave(tl.load(code_ptr + (values >> 4)) * scales, tl.load(code_ptr + (values & 15)) * scales)
    return tile


@triton.jit
def quantized_grouped_matmul_kernel(
    input_ptr, values_ptr, scales_ptr, code_ptr, ends_ptr, output_ptr,
    GROUPS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    VALUES_PER_GROUP: tl.constexpr, SCALES_PER_GROUP: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    IS_INT8: tl.constexpr, IS_TRANSPOSED: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per (tile of one group's rows, block of columns). Programs past the last tile return at once."""
    group, first_row = locate_row_tile(ends_ptr, GROUPS, GROUP_BLOCK, ROW_BLOCK)
    if group >= GROUPS:
        return
    rows = (first_row + tl.arange(0, ROW_BLOCK)).to(tl.int64)[:, None]
    row_mask = rows < tl.load(ends_ptr + group)
    first_column = tl.program_id(1) * COLUMN_BLOCK
    values_ptr += group.to(tl.int64) * VALUES_PER_GROUP
    scales_ptr += group.to(tl.int64) * SCALES_PER_GROUP

    accumulator = tl.zeros([ROW_BLOCK, COLUMN_BLOCK], tl.float32)
    for start in range(0, DEPTH, DEPTH_BLOCK):
        depths = (start + tl.arange(0, DEPTH_BLOCK))[None, :]
        inputs = tl.load(input_ptr + rows * DEPTH + depths, row_mask & (depths < DEPTH), other=0.0)
        if IS_TRANSPOSED:
            weight = _dequantize_tile(
                values_ptr, scales_ptr, code_ptr, first_column, start,
                COLUMNS, DEPTH, COLUMN_BLOCK, DEPTH_BLOCK, SCALE_BLOCK, IS_INT8,
            ).trans()  # fmt: skip
        else:
            weight = _dequantize_tile(
                values_ptr, scales_ptr, code_ptr, start, first_column,
                DEPTH, COLUMNS, DEPTH_BLOCK, COLUMN_BLOCK, SCALE_BLOCK, IS_INT8,
            )  # fmt: skip
        accumulator += tl.dot(inputs, weight.to(inputs.dtype), input_precision="ieee")
    columns = (first_column + tl.arange(0, COLUMN_BLOCK))[None, :]
    tl.store(output_ptr + rows * COLUMNS + columns, accumulator, row_mask & (columns < COLUMNS))


def multiply_groups(inputs: Tensor, matrix: QuantizedMatrix, ends: Tensor, is_transposed: bool) -> Tensor:
    """A `QuantizedGroupedMatmul`."""
    group_count = len(ends)
    column_count = matrix.row_count // group_count if is_transposed else matrix.column_count
    row_block, tile_count = plan_row_tiles(len(inputs), group_count)
    output = inputs.new_empty(len(inputs), column_count)
    with torch.cuda.device_of(inputs):
        quantized_grouped_matmul_kernel[tile_count, triton.cdiv(column_count, _COLUMN_BLOCK)](
            inputs.contiguous(), matrix.values, matrix.scales.view(torch.float32), load_nf4_code(inputs.device),
            ends, output,
            GROUPS=group_count, DEPTH=inputs.shape[1], COLUMNS=column_count,
            VALUES_PER_GROUP=matrix.values.numel() // group_count, SCALES_PER_GROUP=len(matrix.scales) // group_count,
            SCALE_BLOCK=matrix.block_size, IS_INT8=matrix.method == "int8", IS_TRANSPOSED=is_transposed,
            GROUP_BLOCK=triton.next_power_of_2(group_count), ROW_BLOCK=row_block,
            DEPTH_BLOCK=_DEPTH_BLOCK, COLUMN_BLOCK=_COLUMN_BLOCK, num_warps=4, num_stages=2,
        )  # fmt: skip
    return output
