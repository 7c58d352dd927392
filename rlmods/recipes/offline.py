"""The recipes that train on a fixed dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from rlmods.config.fields import option
from rlmods.config.schema import Config
from rlmods.config.scopes import RECIPE_LOSS
from rlmods.recipes.base import DiscountOptions, DPOLossOptions, RecipeConfig, drop_unset
from rlmods.recipes.recipe import Recipe

if TYPE_CHECKING:
    from rlmods.inference.wrapper import TransformersWrapper
    from rlmods.models.value_heads import ILQLHeads


@dataclass
class SFTConfig(RecipeConfig):
    summary = "Offline: supervised fine-tuning on texts, completions or chats."
    form = "supervised"
    shared_defaults: ClassVar[Mapping[str, object]] = {"optimizer.lr": 2e-5}
    lora_lr = 4e-4

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import SFTLoss

        return Recipe(None, SFTLoss(), form=self.form)


@dataclass
class DPOConfig(DPOLossOptions, RecipeConfig):
    summary = "Offline: direct preference optimization on preference pairs."
    form = "preference"
    input_keys = frozenset({"ref_log_probs"})

    def build(self, config: Config) -> Recipe:
        return Recipe(None, self.build_loss(), form=self.form)


@dataclass
class RewardModelConfig(RecipeConfig):
    summary = "Offline: a Bradley-Terry reward model from preference pairs."
    form = "preference"
    input_keys = frozenset({"scores"})
    shared_defaults: ClassVar[Mapping[str, object]] = {"optimizer.lr": 2e-5}
    lora_lr = 4e-4

    margin: float | None = option(None, "The margin between the chosen and the rejected score.", scopes=(RECIPE_LOSS,))
    centre_coef: float | None = option(
        None, "The coefficient of the term that centres the scores at 0.", scopes=(RECIPE_LOSS,)
    )

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import RewardModelLoss

        loss = RewardModelLoss(**drop_unset(margin=self.margin, centre_coef=self.centre_coef))
        return Recipe(None, loss, form=self.form)


@dataclass
class ProcessRewardModelConfig(RecipeConfig):
    summary = "Offline: a process reward model from labelled steps."
    form = "stepwise"
    input_keys = frozenset({"scores"})
    shared_defaults: ClassVar[Mapping[str, object]] = {"optimizer.lr": 2e-5}
    lora_lr = 4e-4

    last_step_only: bool | None = option(None, "Train only on the last step of each row.", scopes=(RECIPE_LOSS,))

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import ProcessRewardLoss

        return Recipe(None, ProcessRewardLoss(**drop_unset(last_step_only=self.last_step_only)), form=self.form)


@dataclass
class ILQLConfig(DiscountOptions, RecipeConfig):
    summary = "Offline: implicit language Q-learning on texts with rewards, and guided sampling."
    form = "rewarded"
    input_keys = frozenset({"values", "q_values"})
    shared_defaults: ClassVar[Mapping[str, object]] = {"optimizer.lr": 5e-5, "optimizer.head_lr": 1e-3}
    lora_lr = 5e-4

    expectile: float | None = option(None, "The expectile of Q that V is regressed to.", scopes=(RECIPE_LOSS,))
    cql_coef: float | None = option(None, "The coefficient of the conservative Q-learning term.", scopes=(RECIPE_LOSS,))
    awac_coef: float | None = option(None, "The coefficient of the language modelling loss.", scopes=(RECIPE_LOSS,))
    awac_beta: float | None = option(
        None, "The inverse temperature of that loss's advantage weights.", scopes=(RECIPE_LOSS,)
    )
    target_rate: float | None = option(None, "The Polyak averaging rate of the target heads.", minimum=0)
    target_every: int | None = option(None, "Optimizer steps between updates of the target heads.", minimum=1)
    guidance: float | None = option(None, "The weight of the advantage in the sampling logits.")
    guidance_top_k: int | None = option(None, "Sample from this many tokens with the highest guided logits.", minimum=1)

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import ILQLLoss

        arguments = drop_unset(
            gamma=self.gamma,
            expectile=self.expectile,
            cql_coef=self.cql_coef,
            awac_coef=self.awac_coef,
            awac_beta=self.awac_beta,
        )
        return Recipe(None, ILQLLoss(**arguments), form=self.form, min_steps=100, heads={"ilql": self._build_heads})

    def _build_heads(self, policy: TransformersWrapper) -> ILQLHeads:
        from rlmods.models.value_heads import ILQLHeads

        arguments = drop_unset(
            target_rate=self.target_rate,
            target_every=self.target_every,
            guidance=self.guidance,
            top_k=self.guidance_top_k,
        )
        return ILQLHeads(policy.hidden_size, policy.vocabulary_size, **arguments)
