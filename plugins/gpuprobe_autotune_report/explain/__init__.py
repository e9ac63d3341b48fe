"""What tuning results mean: one module for each question, with no I/O."""
