"""An armed process: its probes, its record in the run folder, and its forks and exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from . import identity
from .eventlog import EventLog
from .imports import ImportWatcher
from .runtime import Runtime
from .steps import Steps
from .stopping import Stopper

TICK_S = 0.25
_TICKS_PER_SYNC = 4


class Process:
    """What the probes of one process share. It installs no signal handler."""

    def __init__(self, job: str, imports: ImportWatcher) -> None:
        self.job, self.folder, self.imports = job, os.path.dirname(job), imports
        with open(os.path.join(job, "job.json"), encoding="utf-8") as stream:
            self._description = json.load(stream)
        self.on_exit: list[Callable[[], Any]] = []
        self.on_error: list[Callable[[BaseException], Any]] = []
        self.on_fork: list[Callable[[], Any]] = []
        self.on_tick: list[Callable[[], Any]] = []
        self.logs: dict[str, EventLog] = {}
        self.real_exit = os._exit
        self._own = Runtime("gpuprobe", self)
        self.steps = Steps(self._own.when_imported, self._own.guard)
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self.stopper = Stopper(self)
        self._identity: dict[str, Any] = {}
        self._record: EventLog | None = None
        self._ticker: threading.Thread | None = None
        self._ended = False

    def arm(self) -> None:
        """Load and arm each probe."""
        os.register_at_fork(after_in_child=self._own.guard(self._after_fork))
        self._watch_exits()
        for name, settings in self._description["probes"].items():
            runtime = Runtime(name, self)
            runtime.guard(self._arm_probe)(name, runtime, settings)

    def _arm_probe(self, name: str, runtime: Runtime, settings: dict[str, Any]) -> None:
        path = os.path.join(self.job, "bootstrap", "probes", name, "__init__.py")
        spec = importlib.util.spec_from_file_location(f"_gpuprobe_probe_{name}", path)
        if spec is None or spec.loader is None:
            raise ImportError(f"cannot load {path}")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.arm(runtime, settings)

    def _watch_exits(self) -> None:
        @functools.wraps(self.real_exit)
        def _exit(status: int) -> NoReturn:
            # Forked multiprocessing children end this way. Other threads that do are watchdogs.
            if threading.current_thread() is threading.main_thread():
                self._finish()
            self.real_exit(status)

        _exit.__module__ = "os"
        os._exit = _exit
        atexit.register(self._finish)
        # Handlers run last in, first out, so this one runs while torch is still whole.
        self.imports.when_imported("torch", lambda _: atexit.register(self._finish))

    def _finish(self) -> None:
        if self._ended:
            return
        self._ended = True
        error = getattr(sys, "last_value", None)
        if error is not None:
            for on_error in list(self.on_error):
                on_error(error)
        for callback in list(self.on_exit):
            callback()
        self.record_end()

    def _after_fork(self) -> None:
        ticking = self._ticker is not None
        for log in [*self.logs.values(), *filter(None, [self._record])]:
            log.close()
        self.logs.clear()
        self._reset()
        self.steps.after_fork()
        for callback in list(self.on_fork):
            callback()
        if ticking and self.on_tick:
            self.start_ticking()

    def start_ticking(self) -> None:
        """Start the background thread, which exists only while something needs it."""
        with self.lock:
            if self._ticker is None:
                self._ticker = threading.Thread(target=self._tick, name="gpuprobe", daemon=True)
                self._ticker.start()

    def _tick(self) -> None:
        ticks = 0
        while True:
            time.sleep(TICK_S)
            if self._ended or self._own.is_helper():
                return
            for callback in list(self.on_tick):
                callback()
            self._own.guard(self.stopper.poll)()
            ticks += 1
            if ticks % _TICKS_PER_SYNC == 0 and self._description["shared"]:
                for log in [*self.logs.values(), *filter(None, [self._record])]:
                    with contextlib.suppress(OSError):
                        log.sync()

    def enlist(self) -> dict[str, Any]:
        """Claim a label that no other process of the run has, and start this one's record."""
        with self.lock:
            if self._record is None:
                facts = identity.describe()
                label, path = self._claim(facts)
                self._identity = {"label": label, **facts}
                header = {"format": "gpuprobe.process/1", **self._identity}
                self._record = EventLog(path, header, self._own.failed)
                if self._description["shared"]:
                    self.start_ticking()
            return self._identity

    def _claim(self, facts: dict[str, Any]) -> tuple[str, str]:
        plain = f"rank{facts['rank']}" + (f"_attempt{facts['attempt']}" if facts["attempt"] else "")
        unique = f"{plain}_{facts['host'].partition('.')[0]}-{facts['pid']}"
        for label in (plain, unique, f"{unique}-{os.urandom(4).hex()}"):
            path = os.path.join(self.job, "processes", f"{label}.jsonl")
            with contextlib.suppress(FileExistsError):
                # Exclusive creation is atomic on NFS and Lustre, and needs no lock.
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
                return label, path
        raise FileExistsError(path)

    def record(self, entry: dict[str, Any]) -> None:
        """Add to this process's record, after any change to what is known of it."""
        with self.lock:
            known, now = self.enlist(), identity.changeable()
            if known["rank_source"] == "torch.distributed":
                # Leaving the process group does not change who this was.
                now = {key: now[key] for key in ("device", "versions")}
            changes = {key: value for key, value in now.items() if known[key] != value}
            known.update(changes)
            if self._record is not None:
                if changes:
                    self._record.write({"type": "identity", **changes})
                self._record.write(entry)

    def record_end(self) -> None:
        """Say that this process has saved all that it will, if it has saved anything."""
        if self._record is not None:
            self.record({"type": "end"})
