"""A running mean and standard deviation."""

import torch
from torch import Tensor, nn

_MIN_STD = 1e-4


class RunningMoments(nn.Module):
    """The mean and the standard deviation of all observed values. They start at 0 and 1.

    Args:
        *shape: The shape of one value.
    """

    count: Tensor
    mean: Tensor
    deviation: Tensor
    """The standard deviation. Checkpoints store the buffer under this name."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.ones(shape))

    @torch.no_grad()
    def observe(self, values: Tensor) -> None:
        """Update the moments with `values` of shape [N, *shape]."""
        self.count += len(values)
        fraction = len(values) / self.count
        batch_variance, batch_mean = torch.var_mean(values.double(), 0, correction=0)
        delta = batch_mean - self.mean
        old_variance = self.deviation.double().square()
        variance = (1 - fraction) * old_variance + fraction * (batch_variance + (1 - fraction) * delta.square())
        self.mean.copy_(self.mean + fraction * delta)
        self.deviation.copy_(variance.sqrt().clamp(min=_MIN_STD))
