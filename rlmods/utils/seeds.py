"""Seeds that depend on the identity of what is sampled, and not on the order of execution."""

import random
from hashlib import blake2b

import numpy as np
import torch


def derive_seed(*keys: int | str) -> int:
    """Return a 63-bit hash of `keys`, so that different keys give independent seeds."""
    return int.from_bytes(blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, which weight initialization and user code use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
