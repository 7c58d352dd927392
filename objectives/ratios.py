"""Probability ratios, and per-token estimators of the KL divergence. All functions are elementwise."""

from collections.abc import Callable

from torch import Tensor

_MAX_LOG_RATIO = 20.0


def compute_log_ratio(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """Return `log_probs - other_log_probs`, clamped so that its `exp` cannot overflow.

    The gradient of an overflow is NaN, even where the result is clipped afterwards.
    """
    return (log_probs - other_log_probs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def k2(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """Return Schulman's k2 estimator, `log(r)² / 2` with `r = other / policy`."""
    return (log_probs - other_log_probs).square() / 2


def k3(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """Return Schulman's k3 estimator, `r - 1 - log(r)` with `r = other / policy`.

    It is non-negative, and unbiased for KL(policy ‖ other) on samples from the policy.
    """
    log_ratio = compute_log_ratio(other_log_probs, log_probs)
    return log_ratio.expm1() - log_ratio


KL_ESTIMATORS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "k2": lambda log_probs, ref, old: k2(log_probs, ref),
    "k3": lambda log_probs, ref, old: k3(log_probs, ref),
    # As a loss, k3 has the gradient of KL(reference ‖ policy). With the ratio, it has that of KL(policy ‖ reference).
    "k3_ratio": lambda log_probs, ref, old: k3(log_probs, ref) * compute_log_ratio(log_probs, old).exp(),
}
"""Functions of the log-probs of the current, the reference and the old policy, by `kl_estimator`."""
