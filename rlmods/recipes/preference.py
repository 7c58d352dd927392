"""The offline preference recipes that need no pairs or no reference model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rlmods.config.fields import option
from rlmods.config.schema import Config
from rlmods.config.scopes import RECIPE_LOSS
from rlmods.recipes.base import RecipeConfig, drop_unset
from rlmods.recipes.recipe import Recipe
from rlmods.utils.errors import InputError


@dataclass
class KTOConfig(RecipeConfig):
    summary = "Offline: Kahneman-Tversky optimization on completions labeled good or bad, or on pairs."
    form = "unpaired"
    input_keys = frozenset({"ref_log_probs"})

    beta: float | None = option(None, "A higher value keeps the policy closer to the reference.", scopes=(RECIPE_LOSS,))
    desirable_weight: float | None = option(
        None, "The weight of the rows whose label is true.", minimum=0, scopes=(RECIPE_LOSS,)
    )
    undesirable_weight: float | None = option(
        None, "The weight of the rows whose label is false.", minimum=0, scopes=(RECIPE_LOSS,)
    )
    kl_baseline: bool | None = option(
        None, "Subtract an estimate of the KL divergence. false saves two forward passes.", scopes=(RECIPE_LOSS,)
    )

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import KTOLoss

        arguments = drop_unset(
            beta=self.beta,
            desirable_weight=self.desirable_weight,
            undesirable_weight=self.undesirable_weight,
            kl_baseline=self.kl_baseline,
        )
        loss = KTOLoss(**arguments)
        if loss.kl_baseline and config.batch_size == 1 and not config.loss:
            raise InputError(
                "kto estimates its KL baseline from the other rows of a batch, so batch_size must be at least 2. "
                "To limit memory, set micro_batch_tokens instead. Or set algorithm.kl_baseline=false."
            )
        return Recipe(None, loss, form=self.form)


@dataclass
class ORPOConfig(RecipeConfig):
    summary = "Offline: SFT on the chosen completion plus an odds ratio term, with no reference model."
    form = "preference"
    shared_defaults: ClassVar[Mapping[str, object]] = {"optimizer.lr": 8e-6}
    lora_lr = 1.6e-4

    beta: float | None = option(None, "The coefficient of the odds ratio term.", scopes=(RECIPE_LOSS,))

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import ORPOLoss

        return Recipe(None, ORPOLoss(**drop_unset(beta=self.beta)), form=self.form)


@dataclass
class SimPOConfig(RecipeConfig):
    summary = "Offline: a margin between the mean log-probs of a pair, with no reference model."
    form = "preference"
    option_hints: ClassVar[Mapping[str, str]] = {"algorithm.gamma": "The target margin is algorithm.margin"}

    beta: float | None = option(None, "The scale of the mean log-probs, which gives the scores.", scopes=(RECIPE_LOSS,))
    margin: float | None = option(None, "The margin between the chosen and the rejected score.", scopes=(RECIPE_LOSS,))
    label_smoothing: float | None = option(None, "The probability that a label is flipped.", scopes=(RECIPE_LOSS,))

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import SimPOLoss

        loss = SimPOLoss(**drop_unset(beta=self.beta, margin=self.margin, label_smoothing=self.label_smoothing))
        return Recipe(None, loss, form=self.form)
