"""Calls a module, or bare operators, for ever; with STOP, ten times or until it has a trace."""

import glob
import itertools
import os
import sys
import time

import torch

matrix = torch.randn(8, 8)
work = torch.nn.Linear(8, 8) if sys.argv[1] == "modules" else matrix.mm
for count in itertools.count(1):
    work(matrix)
    time.sleep(0.005)
    if os.environ.get("STOP") == "soon" and count == 10:
        break
    if os.environ.get("STOP") == "trace" and glob.glob("gpuprobe-runs/*/trace_*"):
        break
