"""Trains with a real Trainer. The model's kernel first runs in step 3."""

import json
import sys

import torch
import triton
import triton.language as tl
from transformers import Trainer, TrainingArguments

from gpuprobe_autotune_report import AutotuneReportCallback, add_autotune_callback

times = iter([2, 1])


@triton.autotune(
    [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})],
    key=["n"],
    do_bench=lambda *_, **__: next(times),
)
@triton.jit
def negate(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, -tl.load(x + i, i < n), i < n)


class Model(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls >= 3:
            negate[(1,)](x, torch.empty_like(x), 4)
        return {"loss": super().forward(x).sum()}


model, events = Model(4, 1), []
arguments = TrainingArguments(
    sys.argv[1], max_steps=7, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=[{"x": torch.ones(4)}] * 8)
add_autotune_callback(trainer, lambda event: events.append([model.calls, event]), event_type="mine")
add_autotune_callback(trainer, print, enabled=False)
trainer.train()
added = sum(isinstance(c, AutotuneReportCallback) for c in trainer.callback_handler.callbacks)
with open(f"{sys.argv[1]}/seen.json", "w") as file:
    json.dump({"events": events, "added": added}, file)
