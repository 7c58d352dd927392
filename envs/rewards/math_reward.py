"""A reward for the correct answer to a maths problem."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from rlmods.envs.rewards.answer_comparison import compare_answers
from rlmods.envs.rewards.answer_extraction import extract_final_answer
from rlmods.envs.rewards.answer_reference import extract_reference
from rlmods.envs.rewards.math_client import EquivalenceClient
from rlmods.envs.rewards.reward import Reward
from rlmods.utils.errors import InputError


class MathReward(Reward):
    r"""Score 1 if the completion's final answer equals the column `answer`, and 0 otherwise.

    The final answer is the last box, answer tag or answer line after the reasoning. Words are compared as text, and
    expressions with math-verify.

    Args:
        timeout: The CPU time in seconds for one comparison. A final answer that exceeds it scores 0.
        weight: The factor of this reward in the total reward.
        name: The name of this reward in the batch and in the metrics.

    Example:
        >>> from rlmods.envs import MathReward
        >>> MathReward().score(completions=[r"So it is \boxed{1,000}.", "I do not know."], answer=["1000", "1000"])
        [1.0, 0.0]
    """

    def __init__(self, *, timeout: float = 5.0, weight: float = 1.0, name: str = "math") -> None:
        if find_spec("math_verify") is None:
            raise InputError("MathReward needs math-verify: pip install math-verify")
        if not 0 < timeout < math.inf:
            raise InputError(f"MathReward's timeout must be a positive, finite number of seconds, not {timeout}.")
        super().__init__(self._grade_in_thread, weight=weight, name=name)
        self._client = EquivalenceClient(timeout)

    def check_row(self, info: Mapping[str, object]) -> None:
        super().check_row(info)
        if info["answer"] is not Ellipsis:  # Ellipsis means that an earlier transform writes the column.
            extract_reference(info["answer"])

    async def _grade_in_thread(self, final_responses: Sequence[str], answer: Sequence[object]) -> list[bool | None]:
        return await asyncio.to_thread(self._grade_group, final_responses, answer)

    def _grade_group(self, responses: Sequence[str], references: Sequence[object]) -> list[bool | None]:
        pairs = list(zip(map(extract_reference, references), map(extract_final_answer, responses), strict=True))
        results = {pair: compare_answers(*pair, self._client.check_equivalence) for pair in dict.fromkeys(pairs)}
        return [results[pair] for pair in pairs]
