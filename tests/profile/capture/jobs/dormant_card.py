"""Pretends that a card is present, and touches it only after some work on the CPU."""

import os
import sys

import torch

os.environ.pop("CUDA_VISIBLE_DEVICES", None)
sys.modules["_gpuprobe_probe_profile.devices"]._DRIVER_NODES["cuda"] = (os.devnull,)
torch.version.cuda, on_init = "12.8", []
torch.cuda._lazy_call = on_init.append

matrix = torch.ones(8, 8)
assert not torch.autograd.profiler._is_profiler_enabled
for callback in on_init:
    callback()
torch.mm(matrix, matrix)
