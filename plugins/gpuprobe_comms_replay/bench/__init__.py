"""Measure each collective over a range of sizes (`sweep`), fit the result (`curves`), and
estimate a trace's time from it (`predict`)."""
