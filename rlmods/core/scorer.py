"""The module interface of a sampler whose weights are in another process."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch_module import BatchModule
from rlmods.core.token_records import CANDIDATES_KEY
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class RemoteScorer(BatchModule):
    """A mixin that makes a remote sampler a TensorDict module, so that it can be a learner's reference.

    The subclass provides `tokenizer` and `log_probs(batch)`, which gets a CPU batch with the standard keys.
    """

    tokenizer: PreTrainedTokenizerBase
    log_probs: Callable[..., Tensor]

    def __init__(self) -> None:
        super().__init__(["tokens", "attention_mask", "action_mask"], ["log_probs"], ["temperature"])

    def forward(self, batch: TensorDict) -> TensorDict:
        """Write `log_probs`, on the device of the batch's tokens."""
        if CANDIDATES_KEY in batch:
            raise InputError(
                f"{type(self).__name__} cannot normalize log-probs over the candidates of top_k and top_p. Score with "
                "a TransformersWrapper, or unset both."
            )
        device = self.read(batch, "tokens").device
        log_probs = self.log_probs(self.select_standard_keys(batch).cpu())
        return batch.set(self.resolve_key("log_probs"), log_probs.to(device))
