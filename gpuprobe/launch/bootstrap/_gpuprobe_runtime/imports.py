"""Calls back when the job itself imports a module. Nothing is imported on its behalf."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatcher:
    """A meta path finder that leaves the finding to the others, and watches the loading."""

    def __init__(self) -> None:
        self._before: dict[str, Callable[[str], None]] = {}
        self._after: dict[str, list[Callable[[ModuleType], Any]]] = {}
        self._finding: set[str] = set()

    def before_import(self, name: str, callback: Callable[[str], None]) -> None:
        """Call `callback(name)` just before the module's code runs."""
        if name in sys.modules:
            callback(name)
        else:
            self._before[name] = callback

    def when_imported(self, name: str, callback: Callable[[ModuleType], Any]) -> None:
        """Call `callback(module)` once the module's code has run, or now if it has."""
        if _is_loaded(name):
            callback(sys.modules[name])
        else:
            self._after.setdefault(name, []).append(callback)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (name not in self._before and name not in self._after) or name in self._finding:
            return None
        self._finding.add(name)  # Another hook may ask all finders in its turn.
        try:
            for finder in list(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
                    return spec
        finally:
            self._finding.discard(name)
        return None

    def starting(self, name: str) -> None:
        callback = self._before.pop(name, None)
        if callback is not None:
            callback(name)

    def finished(self, name: str) -> None:
        # The others were already being imported when they were asked for.
        for ready in [name, *filter(_is_loaded, list(self._after))]:
            for callback in self._after.pop(ready, ()):
                callback(sys.modules[ready])


class _WatchedLoader:
    """Stands in for a loader until the module runs, and then puts the real one back."""

    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._watcher.starting(name)
        self._loader.exec_module(module)
        self._watcher.finished(name)


def _is_loaded(name: str) -> bool:
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)
