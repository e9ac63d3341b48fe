"""Read any trace into the one model. A module a format; `jobs` puts the files together."""

from gpuprobe_comms_replay.readers.jobs import read_trace, read_traces

__all__ = ["read_trace", "read_traces"]
