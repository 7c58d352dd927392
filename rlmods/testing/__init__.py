"""Test utilities for pipelines and their components. None of them downloads a model or data.

`rlmods.testing.strategies` provides Hypothesis strategies, and requires the `hypothesis` package.
"""

from rlmods.testing.contracts import check_env, check_loss, check_sampler, check_transform
from rlmods.testing.samplers import ScriptedSampler
from rlmods.testing.tiny import ENCODER_DECODERS, FAMILIES, random_batch, tiny_model, tiny_policy, tiny_tokenizer

__all__ = [
    "ENCODER_DECODERS",
    "FAMILIES",
    "ScriptedSampler",
    "check_env",
    "check_loss",
    "check_sampler",
    "check_transform",
    "random_batch",
    "tiny_model",
    "tiny_policy",
    "tiny_tokenizer",
]
