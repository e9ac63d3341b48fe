"""The code that is copied into a run folder and put on the job's PYTHONPATH.

It needs only the standard library of Python 3.10, as the job may not have gpuprobe installed.
"""
