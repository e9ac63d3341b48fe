"""Checks of a model in memory. Only this package and the Triton kernels import torch."""
