"""The policy loss of GRPO and its variants."""

from typing import TypedDict

from tensordict import TensorDict
from torch import Tensor

from rlmods.objectives.corrections import Correction, TruncatedIS
from rlmods.objectives.ratios import KL_ESTIMATORS, compute_log_ratio
from rlmods.objectives.reducers import Reducer, TokenMean
from rlmods.objectives.score_centering import ScoreCentering
from rlmods.objectives.surrogates import PPOClip, SamplerRatioSurrogate, Surrogate
from rlmods.objectives.token_loss import ActionLoss
from rlmods.utils.errors import InputError, check_at_least, check_choice


class PolicyLossOptions(TypedDict, total=False):
    """The keyword arguments of `GRPOLoss`."""

    surrogate: Surrogate | ScoreCentering | None
    reducer: Reducer | None
    kl_coef: float
    kl_estimator: str
    entropy_coef: float
    correction: Correction | None
    drop_truncated: bool


class GRPOLoss(ActionLoss):
    """Policy-gradient loss: `reducer(correction * surrogate + kl_coef * kl - entropy_coef * entropy)`.

    It reads `log_probs`, `sample_log_probs` and `advantage`, each [B, T]. The surrogate's ratio is relative to
    `old_log_probs` if the batch has them, and otherwise to `sample_log_probs`.

    Args:
        surrogate: `PPOClip()` by default, or `SequenceClip`, `CISPO`, `SAPO`, `ProbabilityShiftMask` or a function with
            their signature, or `ScoreCentering`. That and `ProbabilityShiftMask` are always relative to the sampler.
        reducer: `TokenMean()` by default, or `SequenceMean`, `ConstantLength` or a function with their signature.
        kl_coef: Weight of the KL divergence to the reference policy, estimated from `ref_log_probs`.
        kl_estimator: "k3_ratio", "k3" or "k2".
        entropy_coef: Weight of the entropy bonus.
        correction: `TruncatedIS()` or `IcePop()`, for a sampler whose probabilities differ from the learner's. The
            default is `TruncatedIS()` for a batch with `staleness`, as from an `AsyncCollector`, and otherwise none.
        drop_truncated: Exclude the rows whose `truncated` flag is set.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import GRPOLoss
        >>> batch = make_batch([[1]], [[2]], log_probs=[[0, -1.0]], sample_log_probs=[[0, -2.0]], advantage=[[0, 1.0]])
        >>> result = GRPOLoss()(batch)  # The ratio, e, is clipped to 1.2.
        >>> round(result["loss"].item(), 4), result["clip_ratio"].item()
        (-1.2, 1.0)
    """

    name = "policy"

    def __init__(
        self,
        *,
        surrogate: Surrogate | ScoreCentering | None = None,
        reducer: Reducer | None = None,
        kl_coef: float = 0.0,
        kl_estimator: str = "k3_ratio",
        entropy_coef: float = 0.0,
        correction: Correction | None = None,
        drop_truncated: bool = False,
    ) -> None:
        check_at_least(0, kl_coef=kl_coef)
        check_choice("kl_estimator", kl_estimator, KL_ESTIMATORS)
        is_sampler_relative = isinstance(surrogate, SamplerRatioSurrogate)
        if correction and is_sampler_relative:
            raise InputError(f"{type(surrogate).__name__} takes no correction: its ratio is relative to the sampler.")
        in_keys = ["log_probs", "sample_log_probs", "advantage"]
        if kl_coef:
            in_keys.append("ref_log_probs")
        if entropy_coef:
            in_keys.append("entropy")
        if correction:
            in_keys.append("old_log_probs")
        if isinstance(surrogate, ScoreCentering):
            in_keys += ["top_log_probs", "sample_top_log_probs"]
        optional_keys = [] if is_sampler_relative else ["old_log_probs", "staleness"]
        super().__init__(in_keys, reducer, drop_truncated, optional_keys)
        self.surrogate = surrogate or PPOClip()
        self.correction = correction
        self.kl_coef = kl_coef
        self.kl_estimator = kl_estimator
        self.entropy_coef = entropy_coef

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        mask = self._get_mask(batch)
        log_probs = self._read_masked(batch, "log_probs", mask)
        advantage = self._read_masked(batch, "advantage", mask).detach()
        has_old_log_probs = self.correction or (
            self.resolve_key("old_log_probs") in batch and not isinstance(self.surrogate, SamplerRatioSurrogate)
        )
        old_key = "old_log_probs" if has_old_log_probs else "sample_log_probs"
        old_log_probs = self._read_masked(batch, old_key, mask).detach()

        result: Tensor | tuple[Tensor, Tensor]
        if isinstance(self.surrogate, ScoreCentering):
            top_values = (self._read_masked(batch, key, mask) for key in ("top_log_probs", "sample_top_log_probs"))
            result = self.surrogate(log_probs, old_log_probs, advantage, *top_values)
        else:
            result = self.surrogate(log_probs, old_log_probs, advantage, mask)
        losses, is_clipped = result if isinstance(result, tuple) else (result, None)
        metrics = {} if is_clipped is None else {"clip_ratio": is_clipped}

        # Without old_log_probs, the surrogate's ratio is relative to the sampler and already corrects for staleness.
        is_stale = has_old_log_probs and self.resolve_key("staleness") in batch
        correction = self.correction or (TruncatedIS() if is_stale else None)
        if correction:
            sample_log_probs = self._read_masked(batch, "sample_log_probs", mask)
            losses = losses * correction(compute_log_ratio(old_log_probs, sample_log_probs).exp())
        if self.kl_coef:
            ref_log_probs = self._read_masked(batch, "ref_log_probs", mask)
            metrics["kl"] = KL_ESTIMATORS[self.kl_estimator](log_probs, ref_log_probs, old_log_probs)
            losses = losses + self.kl_coef * metrics["kl"]
        if self.entropy_coef:
            metrics["entropy"] = self._read_masked(batch, "entropy", mask)
            losses = losses - self.entropy_coef * metrics["entropy"]
        means = {name: TokenMean()(values.detach(), mask, totals) for name, values in metrics.items()}
        return {"loss": self.reducer(losses, mask, totals), **means}

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        """Also exclude the rows whose advantages are all 0, unless a KL or entropy term gives them a gradient."""
        if self.kl_coef or self.entropy_coef:
            return super().get_active_rows(batch)
        return self._read_masked(batch, "advantage", self._get_mask(batch)).ne(0).any(1)
