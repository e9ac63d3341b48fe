"""Autotuned Triton kernels, for `autotune selftest` and as something to try the commands on."""
