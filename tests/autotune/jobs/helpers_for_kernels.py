"""A library that kernels call into."""

import triton
import triton.language as tl

SCALE = tl.constexpr(0.5)


@triton.constexpr_function
def half(n):
    return n // 2


@triton.jit
def squash(x, gain=SCALE):
    return gain / (1 + tl.exp(-x))
