"""A front end with a spawned and a forked worker, none of which has a rank.

Each worker serves from two threads while the file `load` exists. SIGUSR1 makes the front end write
`signalled`, and the file `stop` ends everything.
"""

import multiprocessing
import os
import signal
import threading
import time

import torch


def serve(model):
    batch = torch.ones(4, 8)
    while not os.path.exists("stop"):
        if os.path.exists("load"):
            with torch.inference_mode():
                model(batch)
        time.sleep(0.01)


def worker(name):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    threads = [threading.Thread(target=serve, args=(model,)) for _ in range(2)]
    for thread in threads:
        thread.start()
    with open(f"ready-{name}", "w") as file:
        file.write(str(os.getpid()))
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: open("signalled", "w").close())
    workers = [
        multiprocessing.get_context(name).Process(target=worker, args=(name,))
        for name in ("fork", "spawn")
    ]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
