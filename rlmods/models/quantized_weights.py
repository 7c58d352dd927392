"""The modules that hold a frozen, quantized weight."""

import torch
from torch import Tensor, nn

from rlmods.kernels.quantized_grouped_matmul import quantized_grouped_matmul, select_group
from rlmods.kernels.quantized_matmul import QuantizedMatrix, dequantize_matrix


class QuantizedWeight(nn.Module):
    """A module whose parameters `quantized_weight` and `scales` are integer tensors, which no dtype conversion changes.

    Attributes:
        layout: The remaining fields of `QuantizedMatrix`.
        weight_dtype: The dtype of a dequantized copy.
    """

    quantized_weight: nn.Parameter
    scales: nn.Parameter
    layout: tuple[str, int, int, int]
    weight_dtype: torch.dtype

    @property
    def matrix(self) -> QuantizedMatrix:
        """The weight, as [outputs, inputs]."""
        return QuantizedMatrix(self.quantized_weight, self.scales, *self.layout)

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """The shape of the weight before quantization, up to a transposition."""
        return self.layout[1:3]

    def set_matrix(self, matrix: QuantizedMatrix, weight_dtype: torch.dtype) -> None:
        self.quantized_weight = nn.Parameter(matrix.values, requires_grad=False)
        self.scales = nn.Parameter(matrix.scales, requires_grad=False)
        self.layout = matrix[2:]
        self.weight_dtype = weight_dtype

    def cast_inputs(self, inputs: Tensor) -> Tensor:
        """Return `inputs` in the autocast dtype, if there is one. Autocast does not apply to custom operators."""
        device_type = inputs.device.type
        return inputs.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else inputs


class QuantizedExpertWeight(QuantizedWeight):
    """One projection of all experts of a layer.

    Args:
        matrix: The experts' matrices, [experts * outputs, inputs].
        weight_dtype: The dtype of a dequantized copy.
        shape: The shape of the model's dense parameter.
        is_transposed: Whether `shape` is [experts, inputs, outputs] instead of [experts, outputs, inputs].
    """

    def __init__(
        self, matrix: QuantizedMatrix, weight_dtype: torch.dtype, shape: torch.Size, is_transposed: bool
    ) -> None:
        super().__init__()
        self.set_matrix(matrix, weight_dtype)
        self.shape = tuple(shape)
        self.is_transposed = is_transposed

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return self.shape

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """Project `inputs`, [rows, inputs], which are sorted by expert. `ends` is the end of each expert's rows."""
        inputs = self.cast_inputs(inputs)
        return quantized_grouped_matmul(inputs, ends, self.quantized_weight, self.scales, *self.layout, True)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the dense weight in the model's layout."""
        weight = self.scales.new_empty(self.shape, dtype=dtype)
        for index, destination in enumerate(weight.mT if self.is_transposed else weight):
            destination.copy_(dequantize_matrix(select_group(self.matrix, index, len(weight)), dtype))
        return weight

    def create_placeholder(self) -> Tensor:
        """Return a tensor with the shape, dtype and device of the dense weight, and the storage of one value."""
        return self.scales.new_zeros((), dtype=self.weight_dtype).expand(self.shape)
