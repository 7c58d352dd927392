"""A sampler that returns predefined completions."""

from collections.abc import Callable, Sequence
from itertools import cycle

from torch import nn
from transformers import PreTrainedTokenizerBase

from rlmods.chat.format import get_chat_format
from rlmods.core.sampler import Reply, Sampler, Sampling
from rlmods.core.stopping import StopConditions
from rlmods.testing.tiny import tiny_tokenizer

type ScriptedCompletion = str | Sequence[int]


class ScriptedSampler(Sampler):
    """A sampler that returns predefined completions, to test environments without a model. Every log-prob is 0.

    Args:
        replies: A list of completions to cycle through, or a function from the decoded prompt to a completion.
            A string is encoded and followed by the EOS token. A list of token ids is used unchanged.
        tokenizer: By default `tiny_tokenizer()`.

    Attributes:
        prompts: The token ids of each request so far.

    Example:
        >>> from rlmods.testing import ScriptedSampler
        >>> sampler = ScriptedSampler(["Paris.", "Rome."])
        >>> batch = sampler.generate(["Capital of France?", "Capital of Italy?"])
        >>> [history[-1]["content"] for history in batch["history"]]
        ['Paris.', 'Rome.']
    """

    def __init__(
        self,
        replies: Sequence[ScriptedCompletion] | Callable[[str], ScriptedCompletion],
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
        self.end_tokens = frozenset([self.tokenizer.eos_token_id, *get_chat_format(self.tokenizer).stop_token_ids])
        self.prompts: list[list[int]] = []
        if callable(replies):
            self._get_completion = replies
        else:
            completions = cycle([replies] if isinstance(replies, str) else replies)
            self._get_completion = lambda _: next(completions)

    async def sample(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        """Return the next completion, up to the first stop condition of `sampling`."""
        self.prompts.append(list(prompt))
        scripted = self._get_completion(self.tokenizer.decode(prompt))
        if isinstance(scripted, str):
            scripted = [*self.tokenizer.encode(scripted, add_special_tokens=False), self.tokenizer.eos_token_id]
        tokens = list(scripted[: sampling.max_new_tokens])
        completion = Reply([], [], [], truncated=False)
        stop_conditions = StopConditions(sampling, self.end_tokens, self.tokenizer)
        stop_conditions.append(completion, tokens, [0.0] * len(tokens), self.version)
        return completion

    def load_weights(self, policy: nn.Module) -> None:
        """Do nothing, since this sampler has no weights."""
