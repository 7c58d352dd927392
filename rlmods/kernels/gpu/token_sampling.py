"""Token sampling as one Triton kernel, with no sort and no cumulative sum over the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmods.kernels.token_sampling import SamplingBatch

_MAX_BLOCK = 8192


@triton.jit
def sample_tokens_kernel(
    logits_ptr, uniform_ptr, temperature_ptr, top_k_ptr, top_p_ptr, tokens_ptr, log_probs_ptr, row_stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, MAX_BLOCKS: tl.constexpr, KEY_BITS: tl.constexpr,
):  # fmt: skip
    """One program per row. The inverse CDF selects a block of the vocabulary, then a token in that block."""
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * row_stride
    scale = 1.0 / tl.load(temperature_ptr + row)
    top_k, top_p = tl.load(top_k_ptr + row), tl.load(top_p_ptr + row)
    uniform = tl.where(top_k == 1, 0.0, tl.load(uniform_ptr + row))  # Greedy takes the first of tied tokens.

    min_key = tl.zeros([], tl.int64)
    block_weights, max_logit = _sum_blocks(row_ptr, scale, min_key, VOCABULARY, BLOCK, MAX_BLOCKS, False)
    total = tl.sum(block_weights)
    if top_k > 0:
        if top_k == 1:
            min_key = _get_sort_key(max_logit)
        else:
            min_key = _find_min_key(row_ptr, 0.0, max_logit, top_k, VOCABULARY, BLOCK, KEY_BITS, True)
        block_weights = _sum_blocks(row_ptr, scale, min_key, VOCABULARY, BLOCK, MAX_BLOCKS, True)[0]
    if top_p < 1:
        mass = top_p * tl.sum(block_weights)
        nucleus_key = _find_min_key(row_ptr, scale, max_logit, mass, VOCABULARY, BLOCK, KEY_BITS, False)
        min_key = tl.maximum(min_key, nucleus_key)
        block_weights = _sum_blocks(row_ptr, scale, min_key, VOCABULARY, BLOCK, MAX_BLOCKS, True)[0]

    block, remainder = _invert_cdf(block_weights, uniform * tl.sum(block_weights), MAX_BLOCKS)
    logits = _load_block(row_ptr, block * BLOCK, VOCABULARY, BLOCK)
    weights = tl.where(_get_sort_key(logits) >= min_key, tl.exp((logits - max_logit) * scale), 0.0)
    token = block * BLOCK + _invert_cdf(weights, remainder, BLOCK)[0]
    tl.store(tokens_ptr + row, token)
    tl.store(log_probs_ptr + row, (tl.load(row_ptr + token).to(tl.float32) - max_logit) * scale - tl.log(total))


@triton.jit
def _load_block(row_ptr, start, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    columns = start + tl.arange(0, BLOCK)
    return tl.load(row_ptr + columns, mask=columns < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _get_sort_key(logits):
    """Map float32 to integers in [0, 2**32) of the same order. The sign and magnitude keep zero low bits zero."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 2147483648


@triton.jit
def _sum_blocks(
    row_ptr, scale, min_key, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, MAX_BLOCKS: tl.constexpr,
    FILTERED: tl.constexpr,
):  # fmt: skip
    """Return each block's sum of `exp((logit - max_logit) * scale)`, and `max_logit`."""
    block_indices = tl.arange(0, MAX_BLOCKS)
    maxima = tl.full([MAX_BLOCKS], -1e30, tl.float32)
    sums = tl.zeros([MAX_BLOCKS], tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, num_stages=3):
        logits = _load_block(row_ptr, start, VOCABULARY, BLOCK)
        block_max = tl.maximum(tl.max(logits), -1e30)
        weights = tl.exp((logits - block_max) * scale)
        if FILTERED:
            weights = tl.where(_get_sort_key(logits) >= min_key, weights, 0.0)
        maxima = tl.where(block_indices == start // BLOCK, block_max, maxima)
        sums = tl.where(block_indices == start // BLOCK, tl.sum(weights), sums)
    max_logit = tl.max(maxima)
    return sums * tl.exp((maxima - max_logit) * scale), max_logit


@triton.jit
def _find_min_key(
    row_ptr, scale, max_logit, target, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, KEY_BITS: tl.constexpr,
    COUNTS: tl.constexpr,
):  # fmt: skip
    """Bisect for the largest key such that the tokens at or above it reach `target`, in count or in weight."""
    min_key = tl.zeros([], tl.int64)
    for bit in range(KEY_BITS):
        candidate = min_key + (tl.full([], 2147483648, tl.int64) >> bit)
        totals = tl.zeros([BLOCK], tl.float32)
        for start in tl.range(0, VOCABULARY, BLOCK, num_stages=3):
            logits = _load_block(row_ptr, start, VOCABULARY, BLOCK)
            weights = 1.0 if COUNTS else tl.exp((logits - max_logit) * scale)
            totals += tl.where(_get_sort_key(logits) >= candidate, weights, 0.0)
        min_key = tl.where(tl.sum(totals) >= target, candidate, min_key)
    return min_key


@triton.jit
def _invert_cdf(weights, target, SIZE: tl.constexpr):
    """Return the index at which the cumulative weight exceeds `target`, and the part of `target` that is inside it.

    If rounding puts `target` at or above the total, the index is the last one with a nonzero weight.
    """
    indices = tl.arange(0, SIZE)
    first = tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), indices, SIZE))
    index = tl.minimum(first, tl.max(tl.where(weights > 0, indices, 0)))
    return index, target - tl.sum(tl.where(indices < index, weights, 0.0))


def sample_tokens(logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
    """Sample a token per row with no host read. Top-k and top-p keep all tokens that tie with the last one kept."""
    row_count, vocabulary_size = logits.shape
    logits = logits.contiguous()
    tokens = logits.new_empty(row_count, dtype=torch.int64)
    log_probs = logits.new_empty(row_count, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocabulary_size), _MAX_BLOCK)
    with torch.cuda.device_of(logits):
        sample_tokens_kernel[row_count,](
            logits, *batch, tokens, log_probs, logits.stride(0),
            VOCABULARY=vocabulary_size, BLOCK=block,
            MAX_BLOCKS=max(triton.next_power_of_2(triton.cdiv(vocabulary_size, block)), 2),
            KEY_BITS=16 if logits.dtype == torch.bfloat16 else 32, num_warps=16,
        )  # fmt: skip
    return tokens, log_probs
