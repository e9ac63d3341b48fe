"""What is logged when an op is issued, waited for and completed."""

from __future__ import annotations

import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .calls import describe, first_tensor
from .journal import Journal
from .stack import Site, Stacks

if TYPE_CHECKING:
    from gpuprobe import Runtime

_BLOCKING_P2P = ("send", "recv", "send_object_list", "recv_object_list")
_HANDOVER_NS = 250_000_000
_MAX_TRACKED = 4096


class _Group(NamedTuple):
    name: str
    ranks: Sequence[int]
    rank: int


@dataclass
class Call:
    """An op that was issued."""

    index: int
    op: dict[str, Any]
    on_host: bool  # on a device, a wait that returns has only ordered two streams
    ranks: Sequence[int] = ()
    storage: int = 0
    ends_batch: Site | None = None
    waited: bool = False


class Recorder:
    """One process's recording."""

    def __init__(self, torch: Any, runtime: Runtime, keep_last: int | None) -> None:
        self._torch, self._dist = torch, torch.distributed
        self._runtime, self._keep_last = runtime, keep_last
        self._stacks = Stacks(torch.__file__)
        self._inherited: list[Any] = []
        self._reset()

    def forked(self) -> None:
        """Start afresh, but keep the parent's Works: freeing one would call CUDA in the child."""
        self._inherited += [self._handing_over, self._running]
        self._reset()

    def _reset(self) -> None:
        self.journal = Journal(self._runtime, self._keep_last)
        self._lock = threading.RLock()
        self._groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()
        self._worlds = 0
        self._unnamed = 0
        self._error = ""
        # A Work keeps its tensors alive, so only these two hold one: until the job has been
        # handed the same Python object, and on the host until it is complete.
        self._handing_over: dict[int, tuple[Any, int]] = {}
        self._running: dict[int, Any] = {}
        self._calls: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
        self._by_storage: dict[int, Call] = {}
        self._device_batches: deque[Call] = deque(maxlen=_MAX_TRACKED)
        self._batch = threading.local()

    def world_made(self, group: Any) -> None:
        """Enlist now: a rank that never reaches a collective must still leave a file."""
        if group is not None and group not in self._groups:
            self._group(group)

    def _group(self, group: Any) -> _Group:
        with self._lock:
            return self._groups.get(group) or self._groups.setdefault(group, self._declare(group))

    def _declare(self, group: Any) -> _Group:
        ranks: Sequence[int] | None
        if group is self._dist.group.WORLD:
            self._worlds += 1
            name, ranks = "default", range(group.size())
        else:
            try:
                name, ranks = group.group_name, self._dist.get_process_group_ranks(group)
            except (KeyError, RuntimeError, ValueError):
                self._unnamed += 1
                name, ranks = f"unregistered {self._unnamed}", None
        if self._worlds > 1:
            name += f"@{self._worlds}"  # torch numbers groups anew after destroy_process_group
        record = {"e": "group", "name": name, "size": group.size(), "rank": group.rank()}
        if isinstance(ranks, range):
            record["store"] = _store_key(self._dist)
        else:
            record.update(ranks=ranks, text=_description(group))
        self.journal.write({**record, "world": isinstance(ranks, range)}, sticky=True)
        ranks = ranks or range(group.size())
        return _Group(name, ranks, ranks[group.rank()])

    def issue(self, operator: str, args: dict[str, Any]) -> Call | None:
        """Log an op before the back end sees it."""
        values = iter(args.values())
        output = first_tensor(next(values))
        tensor = first_tensor(next(values)) if output is None else output
        if tensor is None or tensor.is_meta:
            return None  # A compiler is tracing; nothing is sent.
        self._poll(until_running=True)
        group = self._group(self._dist.ProcessGroup.unbox(args["process_group"]))
        site = self._stacks.here()
        op = describe(operator, args, group.ranks, group.rank)
        op["group"] = group.name
        call = Call(0, op, tensor.is_cpu, group.ranks)
        if not call.on_host:
            op["on_device"] = True
        if "tag" in args:
            self._describe_message(call, site, args["tag"])
        else:
            op["blocking"] = not args.get("async_op", False)
        if not op["blocking"] and tensor.layout == self._torch.strided:
            call.storage = tensor.untyped_storage()._cdata
        if tensor.is_cuda and self._torch.cuda.is_current_stream_capturing():
            self.journal.gap("ops were captured in a CUDA graph, and its replays are not seen")
        api = site.api.f_code.co_name if site.api else ""
        markers = [*site.markers, api] if "object" in api else site.markers
        call.index = self.journal.issue(op, site.source, markers)
        return call

    def _describe_message(self, call: Call, site: Site, tag: int) -> None:
        api = site.api.f_code.co_name if site.api else ""
        # NCCL pairs messages by order alone.
        call.op.update(tag=tag if call.on_host else 0, blocking=api in _BLOCKING_P2P)
        if site.api and api == "batch_isend_irecv":
            call.op["batched"] = True
            left = getattr(self._batch, "left", 0) or len(site.api.f_locals["p2p_op_list"])
            self._batch.left = left - 1
            if left == 1:
                call.ends_batch = site._replace(api=None)

    def issued(self, call: Call, result: Any) -> None:
        """Follow the op's Work, if the back end gave one."""
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else self._dist.Work.unbox(boxed)
        if call.ends_batch:
            self._launch_batch(call, call.ends_batch)
        if work is None:
            if call.op["blocking"]:
                self.journal.end(call.index, "done" if call.on_host else "queued")
            return
        with self._lock:
            self._calls[work] = call
            self._handing_over[threading.get_ident()] = work, self.journal.now()
            if call.storage:
                _remember(self._by_storage, call.storage, call)
            # gloo completes a send or recv only inside its wait.
            if call.on_host and "tag" not in call.op:
                _remember(self._running, call.index, work)

    def _launch_batch(self, last: Call, site: Site) -> None:
        op = {"name": "batch_isend_irecv", "group": last.op["group"], "blocking": False}
        index = self.journal.issue(op, site.source, site.markers)
        if not last.on_host:
            self._device_batches.append(Call(index, op, on_host=False))

    def failed(self, index: int, error: BaseException) -> None:
        self._batch.left = 0
        self.journal.end(index, "failed", text=_summary(error))

    def wait_begins(self, work: Any) -> tuple[Call, int] | None:
        """Log a `Work.wait`. Returns the op, and the index under which to log the end."""
        call = self._calls.get(work)
        if call is None and self._device_batches:
            # NCCL gives a batch one Work of its own, which no operator returns.
            call = self._calls[work] = self._device_batches.popleft()
        return self._begin_wait(call)

    def tensor_wait_begins(self, tensor: Any) -> tuple[Call, int] | None:
        """Log the wait of a functional collective, which names the op by its output."""
        if tensor.is_meta or tensor.layout != self._torch.strided:
            return None
        return self._begin_wait(self._by_storage.get(tensor.untyped_storage()._cdata))

    def _begin_wait(self, call: Call | None) -> tuple[Call, int] | None:
        if call is None or call.waited:
            return None
        call.waited = True
        with self._lock:
            self._running.pop(call.index, None)
            self._handing_over.pop(threading.get_ident(), None)
            if self._by_storage.get(call.storage) is call:
                del self._by_storage[call.storage]
        if call.op["blocking"]:
            return call, call.index
        return call, self.journal.wait(call.index, self._stacks.here().source)

    def wait_ends(self, call: Call, index: int, work: Any) -> None:
        more = {}
        if call.op.get("src") == -1 and work is not None:
            source = call.ranks[work._source_rank()]
            more = {"src": source, "seq": self.journal.count_message({**call.op, "src": source})}
        self.journal.end(index, "done" if call.on_host else "queued", **more)

    def _poll(self, until_running: bool = False) -> None:
        """Notice the ops that completed without a wait that Python could see."""
        with self._lock:
            complete = []
            for index, work in self._running.items():
                if work.is_completed():
                    complete.append(index)
                elif until_running:
                    break
            for index in complete:
                self.journal.write({"e": "seen", "i": index, **_outcome(self._running.pop(index))})

    def tick(self) -> None:
        if not self.journal.started:
            return
        self._poll()
        with self._lock:
            stale = self.journal.now() - _HANDOVER_NS
            self._handing_over = {k: v for k, v in self._handing_over.items() if v[1] > stale}
        if self.journal.idle_due():
            source = self._stacks.main_thread().source
            self.journal.write({"e": "idle", "t": self.journal.now(), "at": source})

    def uncaught(self, error: BaseException) -> None:
        self._error = _summary(error)

    def exit(self) -> None:
        if not self.journal.started:
            return
        self._poll()
        with self._lock:
            self._running.clear()
            self._handing_over.clear()
        record = {"e": "exit", "t": self.journal.now(), "text": self._error}
        self.journal.write(record, sticky=True)


def _remember(table: dict[int, Any], key: int, value: Any) -> None:
    table[key] = value
    if len(table) > _MAX_TRACKED:
        del table[next(iter(table))]


def _outcome(work: Any) -> dict[str, str]:
    """How a complete Work ended. `is_success` would print a deprecation warning into the job."""
    try:
        work.get_future().value()
    except NotImplementedError:
        pass
    except RuntimeError as error:
        if "not implemented" not in str(error):
            return {"state": "failed", "text": _summary(error)}
    return {"state": "done"}


def _store_key(dist: Any) -> str:
    """Tells replicas in one run apart: a digest of where the ranks met."""
    try:
        store = dist.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
    except (KeyError, RuntimeError, ValueError):
        return ""
    # Nodes may spell the host differently, so the port alone stands for a TCP store.
    place = getattr(store, "port", None) or getattr(store, "path", "")
    return f"{zlib.crc32(os.fsencode(str(place))):08x}"


def _description(group: Any) -> str:
    description = str(getattr(group, "group_desc", ""))
    return "" if description == "undefined" else description


def _summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
