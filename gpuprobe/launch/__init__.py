"""Running an unchanged job with probes in each of its Python processes."""
