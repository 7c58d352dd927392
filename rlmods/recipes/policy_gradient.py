"""The online recipes that combine an advantage estimator with a policy gradient loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from rlmods.config.fields import option
from rlmods.config.schema import Config
from rlmods.config.scopes import RECIPE_ADVANTAGE, RECIPE_LOSS, Scope
from rlmods.recipes.base import DiscountOptions, RecipeConfig, drop_unset
from rlmods.recipes.recipe import Recipe

if TYPE_CHECKING:
    from rlmods.objectives import GRPOLoss, ScoreCentering
    from rlmods.objectives.surrogates import Surrogate

_KL_LOSS_TERM: Scope[Config] = Scope(
    lambda config, run: (
        isinstance(config.algorithm, PolicyGradientConfig) and config.algorithm.get_loss_kl_coef(config)
    ),
    "the loss of this run has no KL term",
    lambda config, run: isinstance(config.algorithm, PolicyGradientConfig) and not config.algorithm.has_kl_in_reward,
)
_NO_SCORE_CENTERING: Scope[Config] = Scope(
    lambda config, run: not (isinstance(config.algorithm, ClipRangeConfig) and config.algorithm.score_centering),
    "algorithm.score_centering replaces the surrogate and the correction",
)
_KL_TARGET: Scope[Config] = Scope(
    lambda config, run: isinstance(config.algorithm, PPOConfig) and config.algorithm.kl_target is not None,
    "algorithm.kl_target is unset",
)


@dataclass
class PolicyGradientConfig(RecipeConfig):
    """The arguments of `GRPOLoss` and its surrogate."""

    input_keys = frozenset({"advantage", "entropy", "ref_log_probs"})
    option_hints: ClassVar[Mapping[str, str]] = {"algorithm.beta": "The KL coefficient is kl_coef"}
    default_reducer: ClassVar[str] = "token_mean"
    has_kl_in_reward: ClassVar[bool] = False
    """Whether the advantage estimator applies `kl_coef` instead of the loss."""

    reducer: str | None = option(
        None,
        "The reduction of the token losses.",
        choices=("token_mean", "sequence_mean", "constant_length"),
        scopes=(RECIPE_LOSS,),
    )
    kl_estimator: str | None = option(
        None,
        "The estimator of the loss's KL term.",
        choices=("k3_ratio", "k3", "k2"),
        scopes=(RECIPE_LOSS, _KL_LOSS_TERM),
    )
    correction: str | None = option(
        None,
        "The correction for the mismatch of sampler and learner.",
        choices=("truncated_is", "icepop"),
        scopes=(RECIPE_LOSS, _NO_SCORE_CENTERING),
    )
    drop_truncated: bool | None = option(None, "Exclude truncated completions from the loss.", scopes=(RECIPE_LOSS,))

    def get_loss_kl_coef(self, config: Config) -> float:
        return 0.0 if self.has_kl_in_reward else config.kl_coef

    def build_loss(
        self, config: Config, surrogate: Surrogate | ScoreCentering, loss_class: Callable[..., GRPOLoss] | None = None
    ) -> GRPOLoss:
        """Build a `GRPOLoss`, or a `loss_class` with the same arguments."""
        from rlmods.objectives import ConstantLength, GRPOLoss, IcePop, SequenceMean, TokenMean, TruncatedIS

        reducers = {
            "token_mean": TokenMean(),
            "sequence_mean": SequenceMean(),
            "constant_length": ConstantLength(config.max_new_tokens),
        }
        corrections = {None: None, "truncated_is": TruncatedIS(), "icepop": IcePop()}
        arguments = drop_unset(
            reducer=reducers[self.reducer or self.default_reducer],
            kl_coef=self.get_loss_kl_coef(config),
            kl_estimator=self.kl_estimator,
            entropy_coef=config.entropy_coef,
            correction=corrections[self.correction],
            drop_truncated=self.drop_truncated,
        )
        return (loss_class or GRPOLoss)(surrogate=surrogate, **arguments)


@dataclass
class ClipRangeConfig(PolicyGradientConfig):
    """The options of the recipes whose surrogate clips the probability ratio."""

    clip_low: float | None = option(
        None, "Clip the probability ratio at 1 - clip_low.", minimum=0, scopes=(RECIPE_LOSS, _NO_SCORE_CENTERING)
    )
    clip_high: float | None = option(
        None, "Clip the probability ratio at 1 + clip_high.", minimum=0, scopes=(RECIPE_LOSS, _NO_SCORE_CENTERING)
    )
    score_centering: bool | None = option(
        None, "Replace the surrogate by masked importance sampling with centered scores.", scopes=(RECIPE_LOSS,)
    )

    def build_loss(
        self, config: Config, surrogate: Surrogate | ScoreCentering, loss_class: Callable[..., GRPOLoss] | None = None
    ) -> GRPOLoss:
        from rlmods.objectives import ScoreCentering

        return super().build_loss(config, ScoreCentering() if self.score_centering else surrogate, loss_class)


@dataclass
class ClippedRatioConfig(ClipRangeConfig):
    """The options of the recipes whose surrogate is `PPOClip` or a subclass."""

    dual_clip: float | None = option(
        None,
        "The upper bound of the ratio for tokens with a negative advantage.",
        minimum=1,
        scopes=(RECIPE_LOSS, _NO_SCORE_CENTERING),
    )

    def build_surrogate(self, surrogate_class: Callable[..., Surrogate] | None = None) -> Surrogate:
        """Build a `PPOClip`, or a `surrogate_class` with the same arguments."""
        from rlmods.objectives import PPOClip

        return (surrogate_class or PPOClip)(**drop_unset(low=self.clip_low, high=self.clip_high, dual=self.dual_clip))


@dataclass
class GRPOConfig(ClippedRatioConfig):
    summary = "Group-normalized advantages, PPO clipping and a token-mean loss."

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import GroupAdvantage

        return Recipe(GroupAdvantage(), self.build_loss(config, self.build_surrogate()))


@dataclass
class DrGRPOConfig(ClippedRatioConfig):
    summary = "GRPO without normalization by the group's standard deviation or the completion length."
    default_reducer = "constant_length"

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import GroupAdvantage

        return Recipe(GroupAdvantage(scale=False), self.build_loss(config, self.build_surrogate()))


@dataclass
class RLOOConfig(ClippedRatioConfig):
    summary = "A leave-one-out baseline within each group."

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import GroupAdvantage

        return Recipe(GroupAdvantage(scale=False, leave_one_out=True), self.build_loss(config, self.build_surrogate()))


@dataclass
class DAPOConfig(ClippedRatioConfig):
    summary = "Clip-higher, dynamic sampling and an overlong penalty."

    max_refills: int | None = option(None, "The maximum number of additional sampling rounds per step.", minimum=0)
    overlong_buffer: int | None = option(
        None, "The number of tokens before max_new_tokens that are penalized.", minimum=1
    )
    overlong_penalty: float | None = option(None, "The penalty at max_new_tokens.", minimum=0)

    def build(self, config: Config) -> Recipe:
        from rlmods.collectors import has_signal
        from rlmods.envs.rewards.length_penalty import LongestCompletionPenalty
        from rlmods.objectives import GroupAdvantage, PPOClip

        penalty = LongestCompletionPenalty(
            config.max_new_tokens, self.overlong_buffer, **drop_unset(weight=self.overlong_penalty)
        )
        loss = self.build_loss(config, self.build_surrogate(partial(PPOClip, high=0.28)))
        return Recipe(GroupAdvantage(), loss, transforms=[penalty], keep=has_signal, max_refills=self.max_refills)


@dataclass
class GSPOConfig(ClippedRatioConfig):
    summary = "Clips the sequence-level probability ratio."
    default_reducer = "sequence_mean"

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import GroupAdvantage, SequenceClip

        return Recipe(GroupAdvantage(), self.build_loss(config, self.build_surrogate(SequenceClip)))


@dataclass
class CISPOConfig(ClipRangeConfig):
    """There is no `dual_clip`, because `clip_high` bounds the weight of every token."""

    summary = "Clips the importance weight, so every token keeps a gradient."

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import CISPO, GroupAdvantage

        surrogate = CISPO(**drop_unset(low=self.clip_low, high=self.clip_high))
        return Recipe(GroupAdvantage(), self.build_loss(config, surrogate))


@dataclass
class SAPOConfig(PolicyGradientConfig):
    summary = "A smooth gate on the probability ratio instead of a clip."
    default_reducer = "sequence_mean"

    tau_positive: float | None = option(
        None, "The steepness of the gate for tokens with a positive advantage.", scopes=(RECIPE_LOSS,)
    )
    tau_negative: float | None = option(None, "The steepness of the gate for the other tokens.", scopes=(RECIPE_LOSS,))

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import SAPO, GroupAdvantage

        surrogate = SAPO(**drop_unset(tau_positive=self.tau_positive, tau_negative=self.tau_negative))
        return Recipe(GroupAdvantage(), self.build_loss(config, surrogate))


@dataclass
class GDPOConfig(ClippedRatioConfig):
    summary = "GRPO for several rewards, each of which is normalized before they are summed."

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import DecoupledAdvantage

        return Recipe(DecoupledAdvantage(), self.build_loss(config, self.build_surrogate()))


@dataclass
class ShiftMaskConfig(PolicyGradientConfig):
    summary = "Masks the tokens whose probability has moved far from the sampler's, instead of clipping."
    unused_options: ClassVar[Mapping[str, str]] = {
        "algorithm.correction": "shift_mask takes no correction: its ratio is relative to the sampler"
    }

    max_shift: float | None = option(
        None, "Mask a token whose probability differs from the sampler's by more than this.", scopes=(RECIPE_LOSS,)
    )

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import GroupAdvantage, ProbabilityShiftMask

        surrogate = ProbabilityShiftMask(**drop_unset(max_shift=self.max_shift))
        return Recipe(GroupAdvantage(scale=False), self.build_loss(config, surrogate))


@dataclass
class ReinforcePlusPlusConfig(DiscountOptions, ClippedRatioConfig):
    summary = "Token-level returns whitened over the batch, with the KL penalty in the reward."
    has_kl_in_reward = True

    baseline: bool | None = option(None, "Subtract the group's mean reward.", scopes=(RECIPE_ADVANTAGE,))

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import ReinforceAdvantage

        advantage = ReinforceAdvantage(kl_coef=config.kl_coef, **drop_unset(baseline=self.baseline, gamma=self.gamma))
        return Recipe(advantage, self.build_loss(config, self.build_surrogate()))


@dataclass
class PPOConfig(DiscountOptions, ClippedRatioConfig):
    summary = "A critic and GAE, with the KL penalty in the reward."
    input_keys = PolicyGradientConfig.input_keys | {"values"}
    shared_defaults: ClassVar[Mapping[str, object]] = {
        "prompts_per_step": 64,
        "group_size": 1,
        "passes": 2,
        "kl_coef": 0.05,
        "optimizer.lr": 1e-5,
    }
    lora_lr = 1e-4
    has_kl_in_reward = True

    lam: float | None = option(None, "GAE's lambda.", scopes=(RECIPE_ADVANTAGE,))
    kl_target: float | None = option(
        None, "Adapt kl_coef towards this KL divergence per completion.", scopes=(RECIPE_ADVANTAGE,)
    )
    kl_horizon: int | None = option(
        None, "kl_coef changes by at most 20% over this many completions.", scopes=(_KL_TARGET, RECIPE_ADVANTAGE)
    )
    value_coef: float | None = option(None, "The coefficient of the value loss.", scopes=(RECIPE_LOSS,))
    value_clip: float | None = option(None, "The clipping range of the value update.", scopes=(RECIPE_LOSS,))

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import GAE, PPOLoss

        gae_arguments = drop_unset(gamma=self.gamma, lam=self.lam, kl_target=self.kl_target, kl_horizon=self.kl_horizon)
        loss_class = partial(PPOLoss, **drop_unset(value_coef=self.value_coef, value_clip=self.value_clip))
        loss = self.build_loss(config, self.build_surrogate(), loss_class)
        return Recipe(GAE(kl_coef=config.kl_coef, **gae_arguments), loss)
