"""The attributes of a remote sampler or policy that the controller keeps a copy of."""

from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedTokenizerBase

from rlmods.core.protocols import HasPrecision, HasTokenizer, LanguagePolicy
from rlmods.core.sampler import Sampler
from rlmods.utils.interfaces import implements
from rlmods.weight_sync.receiver import WeightReceiver


@dataclass(frozen=True)
class SamplerMetadata:
    """The attributes that `Sampler` and `WeightReceiver` document."""

    tokenizer: PreTrainedTokenizerBase | None
    version: int
    context_length: int | None
    model_type: str
    end_tokens: frozenset[int]
    returns_unfiltered_log_probs: bool
    precision: str
    weight_format: str
    transfer: str

    @classmethod
    def from_sampler(cls, sampler: Sampler) -> Self:
        receiver = sampler if isinstance(sampler, WeightReceiver) else WeightReceiver  # The class has the defaults.
        return cls(
            tokenizer=sampler.tokenizer if implements(sampler, HasTokenizer) else None,
            version=sampler.version,
            context_length=sampler.context_length,
            model_type=sampler.model_type,
            end_tokens=sampler.end_tokens,
            returns_unfiltered_log_probs=sampler.returns_unfiltered_log_probs,
            precision=sampler.precision if implements(sampler, HasPrecision) else "fp32",
            weight_format=receiver.weight_format,
            transfer=receiver.transfer,
        )


@dataclass(frozen=True)
class PolicyMetadata:
    """The attributes that `LanguagePolicy` documents. The defaults apply to any other TensorDict module."""

    tokenizer: PreTrainedTokenizerBase | None = None
    model_type: str = "causal"
    context_length: int | None = None
    precision: str = "fp32"
    has_adapter: bool = False

    @classmethod
    def from_policy(cls, policy: nn.Module) -> Self:
        if isinstance(policy, LanguagePolicy):
            return cls(policy.tokenizer, policy.model_type, policy.context_length, policy.precision, policy.has_adapter)
        return cls(
            tokenizer=policy.tokenizer if implements(policy, HasTokenizer) else None,
            precision=policy.precision if implements(policy, HasPrecision) else "fp32",
        )
