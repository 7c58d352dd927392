"""A grouped matmul as one Triton kernel, without a gradient. Its launch does not depend on the sizes of the groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmods.kernels.gpu.grouped_tiles import locate_row_tile, plan_row_tiles

_COLUMN_BLOCK = 128
_DEPTH_BYTES = 128  # Of one row of the inputs, per loop iteration.


@triton.jit
def grouped_matmul_kernel(
    input_ptr, weight_ptr, ends_ptr, output_ptr,
    GROUPS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per (tile of one group's rows, block of columns). Programs past the last tile return at once."""
    group, first_row = locate_row_tile(ends_ptr, GROUPS, GROUP_BLOCK, ROW_BLOCK)
    if group >= GROUPS:
        return
    rows = (first_row + tl.arange(0, ROW_BLOCK)).to(tl.int64)[:, None]
    row_mask = rows < tl.load(ends_ptr + group)
    columns = (tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK))[None, :]
    column_pointers = weight_ptr + group.to(tl.int64) * GROUP_STRIDE + columns * COLUMN_STRIDE

    accumulator = tl.zeros([ROW_BLOCK, COLUMN_BLOCK], tl.float32)
    for start in range(0, DEPTH, DEPTH_BLOCK):
        depths = start + tl.arange(0, DEPTH_BLOCK)
        inputs = tl.load(input_ptr + rows * DEPTH + depths[None, :], row_mask & (depths[None, :] < DEPTH), other=0.0)
        weight_mask = (depths[:, None] < DEPTH) & (columns < COLUMNS)
        weight = tl.load(column_pointers + depths[:, None] * DEPTH_STRIDE, weight_mask, other=0.0)
        accumulator += tl.dot(inputs, weight, input_precision="ieee")
    tl.store(output_ptr + rows * COLUMNS + columns, accumulator, row_mask & (columns < COLUMNS))


@torch.library.custom_op("rlmods::grouped_matmul", mutates_args=())
def grouped_matmul(inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """A `GroupedMatmul`. It is a custom operator, so that layers compile around it."""
    group_count, depth, column_count = weight.shape
    row_block, max_tile_count = plan_row_tiles(len(inputs), group_count)
    output = inputs.new_empty(len(inputs), column_count)
    group_stride, depth_stride, column_stride = weight.stride()
    with torch.cuda.device_of(inputs):
        grouped_matmul_kernel[max_tile_count, triton.cdiv(column_count, _COLUMN_BLOCK)](
            inputs.contiguous(), weight, ends, output,
            GROUPS=group_count, DEPTH=depth, COLUMNS=column_count,
            GROUP_STRIDE=group_stride, DEPTH_STRIDE=depth_stride, COLUMN_STRIDE=column_stride,
            GROUP_BLOCK=triton.next_power_of_2(group_count), ROW_BLOCK=row_block,
            DEPTH_BLOCK=_DEPTH_BYTES // inputs.itemsize, COLUMN_BLOCK=_COLUMN_BLOCK, num_warps=4, num_stages=3,
        )  # fmt: skip
    return output


@grouped_matmul.register_fake
def _allocate_output(inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[2])
