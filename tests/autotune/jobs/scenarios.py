"""An interpreted job with a kernel for each situation. It writes what it saw to RESULTS.json.

Trials really run, but most report scripted times, so that the winners are known.
"""

import enum
import json
import os
import sys
import warnings

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

RANK = int(os.environ.get("RANK", "0"))
trials, last, results = {}, {}, {}
warnings.simplefilter("ignore", DeprecationWarning)


def one_program(meta):
    last.update({name: getattr(value, "value", value) for name, value in meta.items()})
    return (1,)


def scripted(name, median_ms, spread=0.001):
    def bench(call, quantiles):
        trials[name] = trials.get(name, 0) + 1
        call()
        time = median_ms(last["BLOCK"])
        return [time, time * (1 - spread), time * (1 + spread)]

    return bench


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


@triton.jit
def twice(x):
    return x * 2


def double_ms(block):
    return {256: 1.0, 512: 2.0}.get(block, 9.0) if size <= 128 else {512: 1.0}.get(block, 3.0)


@triton.autotune(blocks(256, 512, 1024), key=["n"], do_bench=scripted("double", double_ms))
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, twice(tl.load(x + i, i < n)), i < n)


def tie_ms(block):
    return 1.0 if block == 16 else 0.96 if RANK else 1.03


@triton.autotune(blocks(16, 32), key=["n"], do_bench=scripted("tie", tie_ms, spread=0.05))
@triton.jit
def tie(out, n, BLOCK: tl.constexpr):
    tl.store(out, BLOCK + 0)


def clear(arguments):
    arguments["out"].zero_()


@triton.autotune(
    blocks(16, 32, pre_hook=clear), key=[], do_bench=scripted("hooked", lambda b: -b + 99)
)
@triton.jit
def hooked(out, tuner, bench, BLOCK: tl.constexpr):
    tl.atomic_add(out, BLOCK + tuner + bench)


@triton.autotune(
    blocks(16, 32), key=[], reset_to_zero=["out"], do_bench=scripted("accumulate", float)
)
@triton.jit
def accumulate(out, BLOCK: tl.constexpr):
    tl.atomic_add(out, 1)


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


ODD = [
    triton.Config({"BLOCK": 16, "ACC": tl.float16, "TILE": (1, 2), "HOW": Mode.FAST}),
    triton.Config({"BLOCK": 16, "ACC": tl.float32, "TILE": (3, 4), "HOW": Mode.EXACT}, maxnreg=64),
]


@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
@triton.autotune(
    ODD,
    key=["SKIPPED", "KIND", "SHAPE", "MODE", "EVEN"],
    do_bench=scripted("odd", lambda _: 9.0 - last["TILE"][0]),
)
@triton.jit
def odd(
    out,
    n,
    KIND: tl.constexpr,
    SHAPE: tl.constexpr,
    MODE: tl.constexpr,
    EVEN: tl.constexpr,
    BLOCK: tl.constexpr,
    ACC: tl.constexpr,
    TILE: tl.constexpr,
    HOW: tl.constexpr,
    SKIPPED: tl.constexpr = 7,
):
    tl.store(out, TILE[1])


@triton.autotune(blocks(8, 16, 32), key=[], do_bench=scripted("picky", lambda b: 99 - b))
@triton.jit
def picky(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 16, "too small")
    tl.store(out, BLOCK)


@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)


@triton.autotune(blocks(16), key=[])
@triton.jit
def lone(out, BLOCK: tl.constexpr):
    fill(out, BLOCK)


@triton.autotune(blocks(16, 32), [], {"early_config_prune": lambda configs, *_, **__: configs[1:]})
@triton.jit
def pruned(out, BLOCK: tl.constexpr):
    fill(out, BLOCK)


@triton.autotune(blocks(16, 32), key=[])
@triton.jit
def clocked(out, BLOCK: tl.constexpr):
    fill(out, 1)


@triton.autotune(blocks(16, 32), key=[], rep=5)
@triton.jit
def deprecated(out, BLOCK: tl.constexpr):
    fill(out, 2)


class Library(Autotuner):
    def prune_configs(self, kwargs):
        return super().prune_configs(kwargs)[1:]


@triton.jit
def subclassed_kernel(out, n, BLOCK: tl.constexpr):
    fill(out, BLOCK)


subclassed = Library(
    subclassed_kernel,
    subclassed_kernel.arg_names,
    blocks(8, 16, 32),
    ["n"],
    None,
    None,
    do_bench=scripted("subclassed", float),
)


def launch(name, kernel, *args, **kwargs):
    out = torch.full((1,), 5, dtype=torch.int32)
    kernel[one_program](out, *args, **kwargs)
    results[name] = out.item()


if pins := os.environ.get("APPLY_PINS"):
    from gpuprobe_autotune_report import apply_pins

    apply_pins(pins, strict=bool(os.environ.get("STRICT")))

torch.manual_seed(0)
for size in (100, 110, 120, 130, 140, 150, 100):
    x = torch.randn(size)
    y = torch.empty_like(x)
    double[one_program](x, y, size)
    results[f"double {size}"] = last["BLOCK"] if torch.equal(y, x * 2) else "wrong"
launch("tie", tie, 3)
launch("hooked", hooked, tuner=100, bench=200)
launch("accumulate", accumulate)
launch("odd", odd, 4, KIND=tl.bfloat16, SHAPE=(2, 8), MODE=Mode.EXACT)
launch("subclassed", subclassed, 3)
launch("lone", lone)
if not os.environ.get("WITHOUT_PROBE"):
    # Triton alone cannot tune these on a CPU.
    for kernel in (picky, pruned, clocked, deprecated):
        launch(kernel.base_fn.__name__, kernel)
if os.environ.get("PRESET"):
    subclassed.cache[4, "torch.int32"] = subclassed.configs[0]
results["random"] = torch.rand(1).item()
with open(sys.argv[1].format(rank=RANK), "w") as file:
    json.dump({"results": results, "trials": trials}, file)
