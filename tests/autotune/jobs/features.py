"""Kernels that use much of the language. Interpreted, it tunes them for `fit` to compile.

With `features.py ARCH RESULTS.json` it has Triton itself compile the same launches.
"""

import enum
import json
import sys
from typing import NamedTuple

import helpers_for_kernels as library
import stand_in
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Act(enum.IntEnum):
    NONE = 0
    SQUASH = 1


class Strides(NamedTuple):
    row: int
    col: int


DEPTH = tl.constexpr(32)


@triton.autotune([triton.Config({"B": b}, num_stages=5) for b in (16, 32)], key=["K"])
@triton.heuristics({"EVEN": lambda arguments: arguments["K"] % arguments["B"] == 0})
@triton.jit(do_not_specialize=["seed"])
def project(
    a,
    out,
    bias,
    K,
    strides,
    seed,
    gain,
    flag,
    ACT: tl.constexpr,
    ACC: tl.constexpr,
    FN: tl.constexpr,
    EVEN: tl.constexpr,
    B: tl.constexpr,
):
    tl.static_assert(library.half(B) * 2 == B)
    rows, inner = tl.arange(0, B), tl.arange(0, DEPTH)
    total = tl.zeros((B, B), ACC)
    for k in range(0, K, DEPTH):
        at = a + rows[:, None] * strides.row + (k + inner[None, :]) * strides.col
        x = tl.load(at) if EVEN else tl.load(at, k + inner[None, :] < K, other=0.0)
        total += tl.dot(x, tl.trans(x))
    if bias is not None:
        total += tl.load(bias)
    if ACT == 1:
        total = FN(total) + library.squash(total) * gain
    if flag > 0:
        tl.store(out + rows[:, None] * B + rows[None, :], total + seed)


def set_block(arguments):
    arguments["source"].block_shape = [arguments["B"], 32]


@triton.autotune([triton.Config({"B": b}, pre_hook=set_block) for b in (8, 16)], key=[])
@triton.jit
def copy(source, out, B: tl.constexpr):
    at = out + tl.arange(0, B)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(at, source.load([0, 0]))


@triton.autotune([triton.Config({"B": 256}, num_ctas=2)], key=[])
@triton.jit
def clustered(out, B: tl.constexpr):
    tl.store(out + tl.arange(0, B), 1.0)


if len(sys.argv) > 1:
    stand_in.install(int(sys.argv[1]), 1 << 20)
a, out = torch.randn(32, 80).half(), torch.empty(32, 32)
for K, view in ((64, a), (40, a[:, 1:])):
    options = {"ACT": Act.SQUASH, "ACC": tl.float32, "FN": library.squash}
    project[(1,)](view, out, None, K, Strides(*a.stride()), 16, 2.0, 1, **options)
copy[(1,)](TensorDescriptor.from_tensor(torch.randn(32, 32), [1, 1]), out)
clustered[(1,)](out)
if len(sys.argv) > 1:
    found = []
    for tuner, jitted in ((project, project.fn.fn), (copy, copy.fn), (clustered, clustered.fn)):
        for kernel in next(iter(jitted.device_caches.values()))[0].values():
            block = kernel.src.constants[(jitted.arg_names.index("B"),)]
            found.append([tuner.base_fn.__name__, block, kernel.metadata.shared])
    with open(sys.argv[2], "w") as file:
        json.dump(found, file)
