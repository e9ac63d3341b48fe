"""The hooks behind step events, built so that torch.compile does not notice them.

torch's global hooks would not do. Compiled code guards on them, so adding or removing one
recompiles; they put every module on its slow path; and the optimizer's runs inside the
`Optimizer.step` annotation, twice for nested optimizers and never for a step that GradScaler skips.

Each wrapper here first asks `is_dynamo_compiling()`, so a trace sees only the original call and
guards on none of our state. The wrappers' own frames are marked as not to be compiled.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import MutableMapping
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from .steps import Steps

# A module without parameters is usually a loss or a transform, so any other module outranks it.
PLAIN_MODULE, MODULE, OPTIMIZER, FUNCTION = 1, 2, 3, 4


class Nesting(threading.local):
    """Whether this thread is inside a watched call."""

    inside = False


def skip_frames(torch: Any, function: Callable[..., Any], *, callees: bool = False) -> None:
    """Have torch.compile run `function` as it is. This does not import torch._dynamo."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)


def hook_modules(torch: Any, steps: Steps) -> None:
    """Report the calls of outermost modules."""
    original = torch.nn.Module.__call__
    compiling = torch.compiler.is_dynamo_compiling
    nesting = Nesting()

    def within_module() -> bool:
        # Watching may have been switched on in the middle of a forward pass.
        frame: FrameType | None = sys._getframe(2).f_back
        while frame is not None and frame.f_code is not call.__code__:
            frame = frame.f_back
        return frame is not None

    def outermost(module: Any, args: Any, kwargs: Any) -> Any:
        nesting.inside = True
        try:
            level = 0 if within_module() else steps.begin_module(module)
            result = original(module, *args, **kwargs)
        finally:
            nesting.inside = False
        if level:
            steps.end(level, type(module).__name__, module)
        return result

    def in_place(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not compiling() and steps.watching_modules and not nesting.inside:
            return outermost(self, args, kwargs)
        compiled = self._compiled_call_impl
        return self._call_impl(*args, **kwargs) if compiled is None else compiled(*args, **kwargs)

    def wrapping(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not compiling() and steps.watching_modules and not nesting.inside:
            return outermost(self, args, kwargs)
        return original(self, *args, **kwargs)

    # torch's __call__ only chooses between two methods. While that is so, making the choice here
    # saves a frame on every module call, which is most of what an idle hook costs.
    names = getattr(getattr(original, "__code__", None), "co_names", ())
    call = in_place if set(names) == {"_compiled_call_impl", "_call_impl"} else wrapping
    for function in (call, outermost, within_module):
        skip_frames(torch, function)
    torch.nn.Module.__call__ = functools.wraps(original)(call)


def hook_optimizers(torch: Any, steps: Steps, alive: MutableMapping[int, Any]) -> None:
    """Report the outermost optimizer steps, those that GradScaler skips included."""
    compiling = torch.compiler.is_dynamo_compiling
    nesting = Nesting()

    def watch(original: Callable[..., Any], position: int) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not steps.listening or nesting.inside:
                return original(*args, **kwargs)
            optimizer = args[position] if len(args) > position else kwargs.get("optimizer")
            name = type(optimizer).__name__
            nesting.inside = True
            try:
                steps.begin(OPTIMIZER, name, True)
                result = original(*args, **kwargs)
            finally:
                nesting.inside = False
            steps.end(OPTIMIZER, name, optimizer)
            return result

        skip_frames(torch, step)
        step.__dict__["_gpuprobe_step"] = True
        return step

    # Every optimizer passes through this method when it is built or unpickled. It is where torch
    # puts its own annotation round `step`, so ours goes round that.
    patch_step = torch.optim.Optimizer._patch_step_function

    @functools.wraps(patch_step)
    def adopt(optimizer: Any) -> None:
        patch_step(optimizer)
        if compiling():
            return
        alive[id(optimizer)] = optimizer
        cls = type(optimizer)
        if not getattr(cls.step, "_gpuprobe_step", False):
            cls.step = watch(cls.step, 0)

    skip_frames(torch, adopt, callees=True)
    torch.optim.Optimizer._patch_step_function = adopt
    torch.amp.GradScaler.step = watch(torch.amp.GradScaler.step, 1)
