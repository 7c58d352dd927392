"""Assigns the programs of a grouped matmul to tiles of rows. The launch does not depend on the sizes of the groups."""

import triton
import triton.language as tl


def plan_row_tiles(row_count: int, group_count: int) -> tuple[int, int]:
    """Return the rows per tile, and an upper bound of the number of tiles."""
    row_block = 16 if row_count <= 16 * group_count else 64
    return row_block, min(row_count // row_block + group_count, row_count)


@triton.jit
def locate_row_tile(ends_ptr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr):
    """Return the group and the first row of the tile `program_id(0)`. Past the last tile, the group is >= `GROUPS`."""
    tile = tl.program_id(0)
    groups = tl.arange(0, GROUP_BLOCK)
    ends = tl.load(ends_ptr + groups, mask=groups < GROUPS, other=0)
    starts = tl.load(ends_ptr + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0)
    tile_counts = (ends - starts + ROW_BLOCK - 1) // ROW_BLOCK
    tile_ends = tl.cumsum(tile_counts, 0)
    group = tl.sum((tile_ends <= tile).to(tl.int32), 0)
    return group, tl.sum(tl.where(groups == group, starts + (tile - tile_ends + tile_counts) * ROW_BLOCK, 0), 0)
