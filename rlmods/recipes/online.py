"""The online recipes that use no advantage estimator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rlmods.config.fields import option
from rlmods.config.schema import Config
from rlmods.config.scopes import RECIPE_LOSS
from rlmods.recipes.base import DPOLossOptions, RecipeConfig, drop_unset
from rlmods.recipes.recipe import Recipe
from rlmods.utils.errors import InputError


@dataclass
class OnlineDPOConfig(DPOLossOptions, RecipeConfig):
    summary = "DPO on the best and the worst completion of each prompt."
    input_keys = frozenset({"ref_log_probs"})
    unused_options = dict.fromkeys(("kl_coef", "entropy_coef"), "online_dpo regularizes only by algorithm.beta")

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import BestWorstPairs

        return Recipe(None, self.build_loss(), select=BestWorstPairs())


@dataclass
class DistillConfig(RecipeConfig):
    summary = "On-policy distillation from a teacher model."
    needs_reward = False
    shared_defaults: ClassVar[Mapping[str, object]] = {"prompts_per_step": 16, "group_size": 4, "optimizer.lr": 1e-5}
    lora_lr = 1e-4
    unused_options = dict.fromkeys(
        ("kl_coef", "entropy_coef", "reference"), "the only loss term of distill is the KL divergence to its teacher"
    )

    exact: bool | None = option(
        None, "Compute the KL divergence over the full vocabulary, not the sampled tokens.", scopes=(RECIPE_LOSS,)
    )

    def build(self, config: Config) -> Recipe:
        from rlmods.objectives import DistillationLoss

        if config.teacher is None:
            raise InputError("distill needs a teacher: teacher=<Hub name or directory>.")
        return Recipe(None, DistillationLoss(**drop_unset(exact=self.exact)), needs_reward=False)
