"""Inference with a spawned data-loader worker, which makes a tensor as it imports this file."""

import time

import torch

DATA = torch.ones(40, 8)
time.sleep(1)  # A slow import: the worker lives for some ticks before it knows its role.

if __name__ == "__main__":
    model = torch.nn.Linear(8, 8)
    for batch in torch.utils.data.DataLoader(
        DATA, 4, num_workers=1, multiprocessing_context="spawn"
    ):
        model(batch)
