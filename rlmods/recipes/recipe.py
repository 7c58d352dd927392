"""The components that a recipe selects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlmods.utils.interfaces import implements

if TYPE_CHECKING:
    from tensordict import TensorDict
    from torch import nn

    from rlmods.core.batch import Key
    from rlmods.envs import Transform
    from rlmods.inference.wrapper import TransformersWrapper
    from rlmods.objectives import Loss

type BatchFunction = Callable[[TensorDict], TensorDict]
type HeadFactory = Callable[[TransformersWrapper], nn.Module]


@dataclass
class Recipe:
    """The components of an algorithm. A custom recipe is a function from the run's config to a `Recipe`.

    The keys that the loss reads determine the model: `scores` makes it a classifier, and `values` adds a critic.

    Args:
        advantage: The advantage estimator, or None if the loss reads no advantage.
        loss: The loss.
        transforms: Environment transforms for training episodes. They run after the rewards.
        keep: The filter of dynamic sampling. The collector replaces each group for which it returns False.
        max_refills: The maximum number of additional sampling rounds per step. None selects the `Collector`'s default.
        select: A function that selects the rows to train on, before the learner scores them.
        form: The dataset format of an offline recipe, as `Examples` takes it. None for an online recipe.
        min_steps: Offline, if neither `steps` nor `epochs` is set, a small dataset is repeated for this many steps.
        needs_reward: Whether an online run requires a reward.
        heads: The heads to add to the policy by name, each as a function that builds it from the policy.

    Example:
        >>> from rlmods import Recipe
        >>> from rlmods.objectives import GroupAdvantage, GRPOLoss, PPOClip
        >>> def wide_clip(config, clip_high=0.5):
        ...     return Recipe(GroupAdvantage(), GRPOLoss(surrogate=PPOClip(high=clip_high)))
        >>> recipe = wide_clip(config=None)
        >>> recipe.reads_key("advantage"), recipe.reads_key("values")
        (True, False)
    """

    advantage: BatchFunction | None
    loss: Loss
    transforms: Sequence[Transform] = ()
    keep: Callable[[TensorDict], bool] | None = None
    max_refills: int | None = None
    select: BatchFunction | None = None
    form: str | None = None
    min_steps: int = 1
    needs_reward: bool = True
    heads: Mapping[str, HeadFactory] = field(default_factory=dict)

    def count_selected_rows(self, group_size: int) -> int:
        """Return the number of rows that `select` keeps of a group of `group_size` completions."""
        from rlmods.objectives.protocols import FixedSizeSelector

        return self.select.rows_kept if implements(self.select, FixedSizeSelector) else group_size

    def reads_key(self, key: str) -> bool:
        """Return whether `select`, `advantage` or `loss` declares `key` as an input."""
        return key in get_input_keys(self.select, self.advantage, self.loss)


def get_input_keys(*components: object) -> list[Key]:
    """Return the batch keys that `components` declare as inputs. A plain function or None declares none."""
    from rlmods.objectives.protocols import KeyReader

    return [key for component in components if implements(component, KeyReader) for key in component.in_keys]
