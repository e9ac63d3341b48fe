"""One module for each command: it reads, computes and returns the Report."""
