"""The digest and value statistics in C and Triton, beside a NumPy reference."""
