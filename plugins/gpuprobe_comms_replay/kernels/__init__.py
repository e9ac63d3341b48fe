"""Fill a buffer with a known pattern, and verify it after a collective.

`pattern` defines the values in plain Python. `torch_ops` computes them on the CPU and `triton_ops`
on a GPU, and the tests hold both to the definition.
"""
