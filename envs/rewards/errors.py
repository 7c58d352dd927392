"""The error that rewards raise."""

from rlmods.utils.errors import InputError


class RewardError(InputError):
    """A reward function raised an exception, timed out, or did not return one number per completion.

    Example:
        >>> from rlmods.envs import Reward, RewardError
        >>> try:
        ...     Reward(lambda completions: [1.0], name="grader").score(completions=["a", "b"])
        ... except RewardError as error:
        ...     print(error)
        The reward 'grader' returned 1 values for 2 completions.
    """
