"""Files into traces, all-reduce timings and model sizes."""
