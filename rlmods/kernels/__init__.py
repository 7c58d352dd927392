"""Tensor kernels. Each has a torch reference, and `selection` checks a faster implementation against it."""
