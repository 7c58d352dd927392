"""The fused output head: token log-probs under a linear layer, one slice of the vocabulary at a time.

Slicing the vocabulary, not the tokens, writes each row of the weight's gradient once, and on a CPU keeps the logits in
cache. No float32 copy of a batch's logits ever exists.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rlmods.kernels.matmul import add_matmul_, matmul


class Softmax(Protocol):
    """Kernels for one slice of logits, [tokens, width]. All other tensors are [tokens]."""

    def compute_logsumexp(self, logits: Tensor, temperature: Tensor) -> Tensor:
        """Return the float32 log-sum-exp of `logits / temperature`."""

    def compute_gradient_(
        self, logits: Tensor, temperature: Tensor, logsumexp: Tensor, targets: Tensor, log_prob_grad: Tensor
    ) -> Tensor:
        """Return the gradient of `logits`, which may be overwritten. A target may be outside `[0, width)`."""


class TorchSoftmax:
    """The reference `Softmax`, and the CPU kernel."""

    def compute_logsumexp(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return self._apply_temperature(logits, temperature).logsumexp(1)

    def compute_gradient_(
        self, logits: Tensor, temperature: Tensor, logsumexp: Tensor, targets: Tensor, log_prob_grad: Tensor
    ) -> Tensor:
        factor = (log_prob_grad / temperature)[:, None]
        columns, is_inside = _locate_targets(targets, logits.shape[1])
        gradient = self._apply_temperature(logits, temperature).sub_(logsumexp[:, None]).exp_().mul_(-factor)
        return gradient.scatter_add_(1, columns, factor * is_inside[:, None]).to(logits.dtype)

    def _apply_temperature(self, logits: Tensor, temperature: Tensor) -> Tensor:
        return logits.float() if logits.is_cpu and (temperature == 1).all() else logits / temperature[:, None]


@dataclass(frozen=True)
class FusedHead:
    """Computes `log_softmax(linear(hidden) / temperature)` at `tokens`."""

    softmax: Softmax
    slice_logits: int
    """The number of logits in one slice."""
    saved_logits: int
    """The maximum number of logits saved for the backward pass, which recomputes the other slices."""
    accumulate: Callable[[Tensor, Tensor, Tensor], None] = add_matmul_

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        temperature: Tensor,
        get_weight_grad: Callable[[], Tensor | None] = lambda: None,
    ) -> Tensor:
        """Return the log-probs of `tokens`, [N], for `hidden`, [N, hidden size], and `temperature`, [N].

        In the backward pass, `get_weight_grad` may return a float32 buffer to accumulate the gradient of `weight` into.
        """
        saved_logits = self.saved_logits if torch.is_grad_enabled() else 0
        with torch.autocast(hidden.device.type, enabled=False):
            inputs = hidden, weight, bias, tokens.contiguous(), temperature.contiguous()
            return _LogProbs.apply(*inputs, self, saved_logits, get_weight_grad)

    def iterate_slices(self, vocabulary_size: int, token_count: int) -> Iterator[slice]:
        width = max(1, self.slice_logits // max(token_count, 256) // 256) * 256
        for start in range(0, vocabulary_size, width):
            yield slice(start, min(start + width, vocabulary_size))


def get_reference_head(device: torch.device) -> FusedHead:
    """Return the torch kernel. Its slices fit in a CPU's cache, or amortize an accelerator's launch overhead."""
    return FusedHead(TorchSoftmax(), slice_logits=2**21 if device.type == "cpu" else 2**27, saved_logits=2**26)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        temperature: Tensor,
        head: FusedHead,
        saved_logits: int,
        get_weight_grad: Callable[[], Tensor | None],
    ) -> Tensor:
        ctx.head = head
        ctx.get_weight_grad = get_weight_grad
        ctx.logits = {}
        token_logits = torch.zeros_like(temperature)
        logsumexp = torch.full_like(temperature, -torch.inf)
        for rows in head.iterate_slices(len(weight), len(tokens)):
            logits = _compute_logits(hidden, weight, bias, rows)
            columns, is_inside = _locate_targets(tokens - rows.start, logits.shape[1])
            token_logits = torch.where(is_inside, logits.gather(1, columns)[:, 0], token_logits)
            logsumexp = logsumexp.logaddexp(head.softmax.compute_logsumexp(logits, temperature))
            if rows.stop * len(tokens) <= saved_logits:
                ctx.logits[rows.start] = logits
        ctx.save_for_backward(hidden, weight, bias, tokens, temperature, logsumexp)
        return token_logits / temperature - logsumexp

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens, temperature, logsumexp = ctx.saved_tensors
        log_prob_grad = grads[0].contiguous()
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = ctx.get_weight_grad() if ctx.needs_input_grad[1] else None
        returned_weight_grad = None
        if ctx.needs_input_grad[1] and weight_grad is None:
            weight_grad = returned_weight_grad = torch.zeros_like(weight)
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for rows in ctx.head.iterate_slices(len(weight), len(tokens)):
            if (logits := ctx.logits.pop(rows.start, None)) is None:
                logits = _compute_logits(hidden, weight, bias, rows)
            targets = tokens - rows.start
            logit_grad = ctx.head.softmax.compute_gradient_(logits, temperature, logsumexp, targets, log_prob_grad)
            if bias_grad is not None:
                bias_grad[rows] = logit_grad.sum(0, dtype=torch.float32)
            ctx.head.accumulate(hidden_grad, logit_grad, weight[rows].to(hidden.dtype).T)
            if weight_grad is not None:
                ctx.head.accumulate(weight_grad[rows], logit_grad.T, hidden.T)
        return hidden_grad.to(hidden.dtype), returned_weight_grad, bias_grad, None, None, None, None, None


def _locate_targets(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return each target's column, [tokens, 1], clamped to `[0, width)`, and whether it was in that range."""
    columns = targets.clamp(0, width - 1)
    return columns[:, None], columns == targets


def _compute_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    return matmul(hidden, weight[rows].to(hidden.dtype), None if bias is None else bias[rows].to(hidden.dtype))
