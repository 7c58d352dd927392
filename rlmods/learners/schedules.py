"""Learning-rate schedules."""

import math
import warnings
from collections.abc import Callable
from functools import partial

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from rlmods.core.protocols import SchedulerFactory
from rlmods.utils.errors import check_choice

_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def build_lr_scheduler(decay: str, warmup: int, total: int) -> SchedulerFactory:
    """Return the factory of a schedule with linear warmup.

    Unlike in transformers' schedules, the learning rate is never 0, which would waste a sampled batch.

    Args:
        decay: "constant", "linear" or "cosine".
        warmup: The number of optimizer steps of warmup.
        total: The total number of optimizer steps, including the warmup.
    """
    check_choice("The schedule", decay, _DECAYS)

    def compute_factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return _DECAYS[decay](max(0, min(step, total - 1) - warmup) / max(1, total - warmup))

    return partial(LambdaLR, lr_lambda=compute_factor)


def refresh_learning_rates(scheduler: LRScheduler) -> None:
    """Apply the current schedule after a resume. The optimizer's saved rates come from the schedule that saved them."""
    if isinstance(scheduler, LambdaLR):  # Its function is not saved. Other schedulers load their whole schedule.
        scheduler.last_epoch -= 1
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About a step before the optimizer's.
            scheduler.step()
