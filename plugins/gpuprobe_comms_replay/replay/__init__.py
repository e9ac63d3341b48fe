"""Replay a trace: `prepare` fits it to the ranks, `plan` makes their programs, and `results`
turns what they measured into a report. `run.replay_trace` is the whole of it."""
