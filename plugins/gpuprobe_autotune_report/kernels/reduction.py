"""The sum of each row of a matrix."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

_CONFIGS = [
    triton.Config({"BLOCK": block}, num_warps=warps)
    for block, warps in ((256, 2), (1024, 4), (4096, 8))
]


# Rows of similar length share a choice, so that each new length does not tune again.
@triton.autotune(_CONFIGS, key=["cols_bucket"])
@triton.jit(do_not_specialize=["cols_bucket"])
def row_sum_kernel(x_ptr, out_ptr, cols, row_stride, col_stride, cols_bucket, BLOCK: tl.constexpr):
    """out[row] = sum(x[row, :]) in float32. One program takes a row, so there are no atomics."""
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        values = tl.load(x_ptr + row * row_stride + columns * col_stride, columns < cols, other=0.0)
        total += values.to(tl.float32)
    tl.store(out_ptr + row, tl.sum(total))


def row_sum(x: torch.Tensor) -> torch.Tensor:
    """`x.sum(1)` in float32, for a matrix with any strides."""
    if x.ndim != 2:
        raise ValueError(f"expected a matrix, not the shape {list(x.shape)}")
    rows, cols = x.shape
    if not (rows and cols):
        return x.new_zeros(rows, dtype=torch.float32)
    out = x.new_empty(rows, dtype=torch.float32)
    row_sum_kernel[(rows,)](x, out, cols, *x.stride(), triton.next_power_of_2(cols))
    return out
