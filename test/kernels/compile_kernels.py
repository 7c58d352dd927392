"""Compiles every Triton kernel for the given compute capabilities, with no GPU, and prints one line per binary.

It runs in its own process, because the other tests import Triton in interpreter mode.
"""

import sys
from inspect import signature

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction
from triton.runtime.jit import mangle_type

from rlmods.kernels.attention import AttentionParams
from rlmods.kernels.decode_attention import DecodeBatch, LayerCache
from rlmods.kernels.gpu.decode_attention import FusedDecodeAttention
from rlmods.kernels.gpu.decode_scan import FusedDecodeScan
from rlmods.kernels.gpu.grouped_matmul import grouped_matmul
from rlmods.kernels.gpu.log_probs import FusedSoftmax
from rlmods.kernels.gpu.quantized_grouped_matmul import multiply_groups
from rlmods.kernels.gpu.token_sampling import sample_tokens
from rlmods.kernels.quantized_grouped_matmul import quantize_groups
from rlmods.kernels.recurrence import ScanInputs
from rlmods.kernels.token_sampling import SamplingBatch


def compile_instead_of_launching(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    arguments = signature(kernel.fn).bind(*args, **kwargs).arguments
    constants = {param.name: arguments[param.name] for param in kernel.params if param.is_constexpr}
    types = {name: "constexpr" if name in constants else mangle_type(value) for name, value in arguments.items()}
    alignment = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if name.endswith("_ptr")}
    for capability in map(int, sys.argv[1:]):
        source = ASTSource(kernel, types, constants, alignment)
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        print(kernel.fn.__name__, capability, len(binary.asm["cubin"]), binary.metadata.shared)


def launch_all_kernels(dtype, head_dim, softcap):
    indices = torch.zeros(4, dtype=torch.int64)
    ones = torch.ones(4)
    logits = torch.zeros(4, 151_936, dtype=dtype)
    query = torch.zeros(4, 12, head_dim, dtype=dtype)
    key = torch.zeros(4, 2, head_dim, dtype=dtype)
    sinks = None if softcap else torch.zeros(12, dtype=dtype)
    attention = FusedDecodeAttention(DecodeBatch(torch.zeros(4, 64, dtype=torch.int32), indices, indices))
    attention(query, key, key, LayerCache(key, key), AttentionParams(0.1, softcap, sinks=sinks))
    gates = torch.zeros(4, 12)
    FusedDecodeScan(indices)(ScanInputs(query, key, key, gates, None if softcap else gates), torch.zeros(1))
    weight = torch.zeros(6, head_dim, 256, dtype=dtype)
    grouped_matmul(torch.zeros(4 if softcap else 400, head_dim, dtype=dtype), weight, indices.int())
    method, is_transposed = ("int8", False) if softcap else ("nf4", True)
    matrix = quantize_groups(torch.zeros(4, head_dim, head_dim), method)
    multiply_groups(torch.zeros(4 if softcap else 400, head_dim, dtype=dtype), matrix, indices.int(), is_transposed)
    sample_tokens(logits, SamplingBatch(ones, ones, ones, ones))
    FusedSoftmax().compute_logsumexp(logits, ones)
    FusedSoftmax().compute_gradient_(logits, ones, ones, indices, ones)


if __name__ == "__main__":
    JITFunction.run = compile_instead_of_launching
    launch_all_kernels(torch.bfloat16, 128, None)
    launch_all_kernels(torch.float32, 80, 30.0)
