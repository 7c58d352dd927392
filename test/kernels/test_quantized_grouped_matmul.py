import numpy as np
import pytest
import torch

from rlmods.kernels import quantized_grouped_matmul as reference
from rlmods.kernels.gpu import quantized_grouped_matmul as triton_kernel
from rlmods.kernels.quantized_matmul import dequantize_matrix

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("kernel", [reference.multiply_groups, triton_kernel.multiply_groups], ids=["torch", "triton"])
@pytest.mark.parametrize("method", ["nf4", "int8"])
@pytest.mark.parametrize(("sizes", "is_transposed"), [([1, 0, 17], True), ([0, 70, 1], False)])
def test_each_row_is_multiplied_by_the_dequantized_matrix_of_its_group(kernel, method, sizes, is_transposed):
    torch.manual_seed(0)
    matrix = reference.quantize_groups(torch.randn(3, 80, 72, device=DEVICE), method)
    weights = dequantize_matrix(matrix, torch.float32).view(3, 80, 72).double()
    weights = weights.mT if is_transposed else weights
    inputs = torch.randn(sum(sizes), weights.shape[1], device=DEVICE)
    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=DEVICE)
    expected = torch.cat([rows.double() @ weight for rows, weight in zip(inputs.split(sizes), weights, strict=True)])
    torch.testing.assert_close(kernel(inputs, matrix, ends, is_transposed), expected.float(), atol=1e-4, rtol=0)


def test_the_check_of_a_kernel_rejects_a_wrong_result():
    reference.check_kernel(reference.multiply_groups, DEVICE, torch.float32, "nf4")
    with pytest.raises(ArithmeticError):
        reference.check_kernel(lambda *args: 1.01 * reference.multiply_groups(*args), DEVICE, torch.float32, "nf4")
