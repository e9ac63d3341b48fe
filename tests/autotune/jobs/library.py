"""Launches two of fla-core's autotuned kernels, and holds them to torch."""

import torch
from fla.ops.common.chunk_o import chunk_fwd_o
from fla.ops.utils import chunk_local_cumsum

torch.manual_seed(0)
g = torch.randn(1, 64, 2)
torch.testing.assert_close(chunk_local_cumsum(g, 64), g.cumsum(1), atol=1e-4, rtol=1e-4)

q, k, v = torch.randn(3, 1, 64, 1, 32)
out = chunk_fwd_o(q, k, v, torch.zeros(1, 1, 1, 32, 32), scale=1.0)
q, k, v = (tensor[0, :, 0] for tensor in (q, k, v))
torch.testing.assert_close(out[0, :, 0], (q @ k.T).tril() @ v, atol=1e-3, rtol=1e-3)
