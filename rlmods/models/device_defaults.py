"""The default device, precision and load dtype of this process."""

import os

import torch


def get_default_device() -> torch.device:
    """Return the GPU of this process's `LOCAL_RANK`, which a launcher such as torchrun sets, or else the CPU."""
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def get_default_precision(device_type: str) -> str:
    return "bf16" if device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def get_load_dtype(precision: str | None, device: str | torch.device | None) -> str:
    """Return the `dtype` to load in. For 16 bits it is the checkpoint's, and the wrapper converts the weights."""
    precision = precision or get_default_precision(torch.device(device or get_default_device()).type)
    return "float32" if precision == "fp32" else "auto"
