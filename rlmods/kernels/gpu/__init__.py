"""Triton kernels. `rlmods.kernels.selection` imports them on demand, because Triton is not installed everywhere."""
