"""Helpers for the tests that start a vLLM engine."""

from functools import partial

import torch

from rlmods import Learner, TransformersWrapper, make_batch
from rlmods.objectives import GRPOLoss
from rlmods.testing import tiny_model, tiny_tokenizer

ENGINE_OPTIONS = {"precision": "fp32", "cache_gb": 0.05}
PROMPT = list(range(3, 203))  # More than a block of the prefix cache.


def save_tiny_model(model_directory, family="llama", **config):
    model = tiny_model(family, hidden_size=128, initializer_range=0.05, **config)  # head_dim=32
    model.save_pretrained(model_directory)
    tiny_tokenizer().save_pretrained(model_directory)
    return str(model_directory)


def build_learner(model_directory, **options):
    policy = TransformersWrapper.from_pretrained(model_directory, precision="fp32", **options)
    return Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-3))


def compute_log_prob_error(policy, prompt, completion):
    batch = make_batch([prompt], [completion.tokens])
    return (policy.log_probs(batch)[batch["action_mask"]] - torch.tensor(completion.log_probs)).abs()
