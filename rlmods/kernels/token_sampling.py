"""Samples a token from each row of logits. This is the torch reference, and the CPU kernel."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class SamplingBatch(NamedTuple):
    """The sampling parameters of one decode step. Each is a float32 tensor of shape [rows] on the device."""

    uniform: Tensor
    """A sample from [0, 1], which selects the token by inverse CDF."""
    temperature: Tensor
    top_k: Tensor
    """0 disables the filter, and 1 is greedy."""
    top_p: Tensor


TokenSampler = Callable[[Tensor, SamplingBatch], tuple[Tensor, Tensor]]
"""Returns each row's token and its log-prob before top-k and top-p. Non-finite logits give a non-finite log-prob."""


def sample_tokens(logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `logits`, [rows, vocabulary size]. This reads `batch` on the host."""
    logits = logits.float()
    if (batch.temperature != 1).any():
        logits = logits / batch.temperature[:, None]
    probabilities = logits.softmax(-1)
    uniform = batch.uniform[:, None]

    rows_by_filter: dict[tuple[int, float], list[int]] = defaultdict(list)
    for row, filters in enumerate(zip(batch.top_k.long().tolist(), batch.top_p.tolist(), strict=True)):
        rows_by_filter[filters].append(row)
    tokens = torch.zeros_like(uniform, dtype=torch.int64)
    for (top_k, top_p), rows in rows_by_filter.items():
        index = rows if len(rows_by_filter) > 1 else slice(None)
        tokens[index] = _sample_filtered(probabilities[index], uniform[index], top_k, top_p)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def compute_top_log_probs(
    logits: Tensor, batch: SamplingBatch, tokens: Tensor, log_probs: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distribution that `tokens` were sampled from, after top-k and top-p. No value is read on the host.

    Args:
        logits: [rows, vocabulary size].
        batch: The result is meaningful for the rows that have no filter, and those whose `top_k` is at most `count`.
        tokens: [rows]: the result of a `TokenSampler`.
        log_probs: [rows]: its log-probs, before top-k and top-p.
        count: The number of tokens to return for each row.

    Returns:
        The log-probs of `tokens`, then the [rows, count] most probable tokens and their log-probs in descending order.
        With a filter, log-probs are normalized over the candidates, which include `tokens`, and are otherwise `-inf`.
    """
    top_logits, top_tokens = logits.topk(min(count, logits.shape[1]))
    tokens, log_probs, top_k, top_p = (values[:, None] for values in (tokens, log_probs, batch.top_k, batch.top_p))
    top_log_probs = (top_logits.float() - logits.gather(1, tokens).float()) / batch.temperature[:, None] + log_probs
    is_filtered = top_k > 0
    # A token that ties with the last of `top_tokens` may have been sampled.
    is_missing = is_filtered & (top_tokens != tokens).all(1, keepdim=True)
    top_tokens[:, -1:] = torch.where(is_missing, tokens, top_tokens[:, -1:])

    is_kept = top_log_probs >= top_log_probs.gather(1, top_k.long().clamp(1, top_tokens.shape[1]) - 1)
    weights = top_log_probs.exp() * is_kept
    is_kept &= (top_p == 1) | (weights.cumsum(1) - weights < top_p * weights.sum(1, keepdim=True))
    threshold = torch.minimum(top_log_probs.where(is_kept, 0).amin(1, keepdim=True), log_probs)
    top_log_probs = top_log_probs.masked_fill(is_filtered & (top_log_probs < threshold), -torch.inf)
    normalizer = top_log_probs.logsumexp(1, keepdim=True).where(is_filtered, 0)
    return (log_probs - normalizer)[:, 0], top_tokens, top_log_probs - normalizer


def _sample_filtered(probabilities: Tensor, uniform: Tensor, top_k: int, top_p: float) -> Tensor:
    if not top_k and top_p == 1:
        return _invert_cdf(probabilities, uniform)
    top_probs, tokens = probabilities.topk(min(top_k or 1024, probabilities.shape[1]))
    if not top_k and (top_probs.sum(1) < top_p).any():  # A full sort is slow, and rarely needed.
        top_probs, tokens = probabilities.sort(descending=True)
    if top_p < 1:
        total = top_probs.sum(1, keepdim=True) if top_k else 1.0
        top_probs = top_probs.masked_fill(top_probs.cumsum(1) - top_probs >= top_p * total, 0)
    return tokens.gather(1, _invert_cdf(top_probs, uniform))


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(1)
    total = cumulative[:, -1:]
    # Rounding must not move the target past the last token with a nonzero weight.
    target = torch.minimum(uniform * total, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(cumulative, target, right=True).clamp(max=weights.shape[1] - 1)
