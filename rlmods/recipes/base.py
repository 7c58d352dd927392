"""The base class of the built-in recipes, and the options that online and offline recipes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rlmods.config.fields import option
from rlmods.config.schema import Config
from rlmods.config.scopes import RECIPE_ADVANTAGE, RECIPE_LOSS, RECIPE_LOSS_IF_OFFLINE
from rlmods.config.sections import AlgorithmConfig
from rlmods.recipes.recipe import Recipe

if TYPE_CHECKING:
    from rlmods.objectives import DPOLoss


@dataclass
class RecipeConfig(AlgorithmConfig, ABC):
    """The `algorithm` section of a built-in recipe. Its fields are the recipe's options.

    An option is None unless the user sets it, so its default is declared once, by the component that receives it.
    """

    summary: ClassVar[str]
    """The line that `--help` shows."""
    form: ClassVar[str | None] = None
    """The dataset format of an offline recipe."""
    unused_options: ClassVar[Mapping[str, str]] = {}
    """The shared or inherited options that the recipe ignores, each with the reason."""
    option_hints: ClassVar[Mapping[str, str]] = {}
    """For an option of another recipe, a sentence that names this recipe's option for the same symbol."""

    @abstractmethod
    def build(self, config: Config) -> Recipe:
        """Return the recipe's components. `config.algorithm` is this object."""


def drop_unset(**arguments: object) -> dict[str, Any]:
    """Return the keyword arguments that are not None, so that the callee's defaults apply to the others."""
    return {name: value for name, value in arguments.items() if value is not None}


@dataclass
class DiscountOptions:
    """The discount factor, which online recipes pass to the advantage estimator and offline ones to the loss."""

    gamma: float | None = option(
        None, "The discount factor per token.", minimum=0, scopes=(RECIPE_LOSS_IF_OFFLINE, RECIPE_ADVANTAGE)
    )


@dataclass
class DPOLossOptions:
    """The arguments of `DPOLoss`."""

    beta: float | None = option(None, "A higher value keeps the policy closer to the reference.", scopes=(RECIPE_LOSS,))
    loss_type: str | None = option(None, "The preference loss.", choices=("sigmoid", "ipo"), scopes=(RECIPE_LOSS,))
    label_smoothing: float | None = option(None, "The probability that a label is flipped.", scopes=(RECIPE_LOSS,))

    def build_loss(self) -> DPOLoss:
        from rlmods.objectives import DPOLoss

        return DPOLoss(**drop_unset(beta=self.beta, loss_type=self.loss_type, label_smoothing=self.label_smoothing))
