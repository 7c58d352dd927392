"""Copies between the host and a device that do not wait for the device's queued work."""

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. The caller must not modify it afterwards: on a CPU, the result shares its memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class HostCopy:
    """Starts an asynchronous copy of `tensor` to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Block until the copy is complete, and return it."""
        if self._event:
            self._event.synchronize()
        return self._tensor
