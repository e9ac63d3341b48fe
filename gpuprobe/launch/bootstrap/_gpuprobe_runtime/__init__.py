"""One runtime for all probes in a process: import hooks, forks, step events and shutdown."""
