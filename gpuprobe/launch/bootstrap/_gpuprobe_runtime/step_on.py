"""Steps that are the calls of a function which the user names as MODULE:FUNCTION."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

from .step_hooks import FUNCTION, Nesting, skip_frames

if TYPE_CHECKING:
    from .steps import Steps

# multiprocessing's spawn runs the script again under the second name.
_SCRIPT_NAMES = ("__main__", "__mp_main__")


class StepFunction:
    """Wraps the named function as soon as it exists. `problem` says why it is not wrapped."""

    def __init__(self, target: str, steps: Steps) -> None:
        self.target = target
        self._module, _, path = target.partition(":")
        self._path = path.split(".")
        self._steps = steps
        self._torch: Any = None
        self.problem = f"the job never imported a module named {self._module}"

    def attach(
        self, torch: Any, when_imported: Callable[[str, Callable[[Any], None]], object]
    ) -> None:
        """Look in the script and in modules that are being imported, else wait for the import."""
        self._torch = torch
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "<module>" and self._names(frame.f_globals):
                if not self._wrap_in(frame.f_globals):
                    self._await_definition(frame)
                return
            frame = frame.f_back
        script = vars(sys.modules["__main__"])
        if self._names(script):
            self._wrap_in(script)
        else:
            when_imported(self._module, self._wrap_in_module)

    def _names(self, namespace: dict[str, Any]) -> bool:
        name = namespace.get("__name__")
        if name not in _SCRIPT_NAMES:
            return name == self._module
        file = os.path.basename(namespace.get("__file__") or "")
        spec_name = getattr(namespace.get("__spec__"), "name", None)
        return self._module in ("__main__", file, os.path.splitext(file)[0], spec_name)

    def _wrap_in_module(self, module: Any) -> None:
        # Packages that export lazily only put a name in their namespace once it is asked for.
        getattr(module, self._path[0], None)
        self._wrap_in(vars(module))

    def _await_definition(self, frame: FrameType) -> None:
        """Follow a module's top-level lines until the `def` has run: no hook exists for that."""
        if self._path[0] not in frame.f_code.co_names:
            return
        if sys.gettrace() is not None:
            self.problem = "a debugger or coverage tool was tracing the module that defines it"
            return

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if self._path[0] not in frame.f_globals and event != "return":
                return on_line
            sys.settrace(None)
            frame.f_trace = None
            self._steps.guard(self._wrap_in)(frame.f_globals)
            return None

        frame.f_trace = on_line
        sys.settrace(lambda *_: None)

    def _wrap_in(self, namespace: dict[str, Any]) -> bool:
        """Returns whether the first part of the name exists yet."""
        first, *rest = self._path
        self.problem = f"{self._module} has no function {'.'.join(self._path)}"
        if first not in namespace:
            return False
        owner, found = None, namespace[first]
        for name in rest:
            owner = found
            static = inspect.isclass(owner)
            found = (inspect.getattr_static if static else getattr)(owner, name, None)
        kind = type(found) if isinstance(found, (staticmethod, classmethod)) else None
        function = found.__func__ if kind else found
        if not callable(function) or inspect.isclass(function):
            return True
        if isinstance(function, self._torch.nn.Module):
            self.problem = f"it is a module; name its method, as in {self.target}.forward"
            return True
        wrapper = self._wrapper(function)
        if rest:
            setattr(owner, rest[-1], kind(wrapper) if kind else wrapper)
        else:
            namespace[first] = wrapper
            _rebind(first, function, wrapper)
        self.problem = ""
        return True

    def _wrapper(self, function: Callable[..., Any]) -> Callable[..., Any]:
        steps, name, nesting = self._steps, self.target, Nesting()
        compiling = self._torch.compiler.is_dynamo_compiling

        def call(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not steps.listening or nesting.inside:
                return function(*args, **kwargs)
            nesting.inside = True
            try:
                steps.begin(FUNCTION, name, False)
                result = function(*args, **kwargs)
            finally:
                nesting.inside = False
            steps.end(FUNCTION, name, self)
            return result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            steps.begin(FUNCTION, name, False)
            result = await function(*args, **kwargs)
            steps.end(FUNCTION, name, self)
            return result

        def call_generator(*args: Any, **kwargs: Any) -> Any:
            steps.begin(FUNCTION, name, False)
            result = yield from function(*args, **kwargs)
            steps.end(FUNCTION, name, self)
            return result

        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = call_async
        elif inspect.isgeneratorfunction(function):
            wrapper = call_generator
        skip_frames(self._torch, wrapper)
        functools.update_wrapper(wrapper, function)
        # torch.compile marks its functions so that it can unwrap them; ours is not one of them.
        for key in [key for key in vars(wrapper) if key.startswith("_torchdynamo")]:
            delattr(wrapper, key)
        return wrapper


def _rebind(name: str, old: object, new: object) -> None:
    """Reach the copies that `from module import name` has already made."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        if namespace.get(name) is old:
            namespace[name] = new
