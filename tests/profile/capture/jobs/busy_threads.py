"""Starts and stops captures of all threads while those threads never stop working."""

import threading
import time

import torch

from gpuprobe_profile.probe.capture import Capture, Detail

stop = threading.Event()


def work(size):
    matrix = torch.randn(size, size)
    while not stop.is_set():
        with torch.profiler.record_function("long"):
            for _ in range(300):
                torch.linalg.matrix_power(matrix, 9).relu()


threads = [threading.Thread(target=work, args=(size,)) for size in (8, 8, 200)]
for thread in threads:
    thread.start()
for index in range(60):
    capture = Capture(torch, Detail(shapes=True, stack=index % 4 == 3), None, all_threads=True)
    capture.start()
    time.sleep(0.01)
    capture.stop({})
    capture.release()
stop.set()
