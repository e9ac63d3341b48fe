import json
import os
from pathlib import Path

import pytest


class Entries:
    """PARAM entries, briefly."""

    @staticmethod
    def op(name, size_in=None, size_out=None, **keys):
        sizes = {"in_msg_size": size_in, "out_msg_size": size_in if size_out is None else size_out}
        return {"comms": name, **({} if size_in is None else sizes), **keys}

    def p2p(self, name, size, src, dst, **keys):
        return self.op(name, size, src_rank=src, dst_rank=dst, **keys)

    def pair(self, size, src, dst, **keys):
        return [self.p2p(name, size, src, dst, **keys) for name in ("send", "recv")]

    def exchange(self, sent, rank):
        """A rank's all_to_allv, where rank i sends sent[i][j] elements to rank j."""
        received = [row[rank] for row in sent]
        splits = {"in_split": sent[rank], "out_split": received}
        return self.op("all_to_allv", sum(sent[rank]), sum(received), **splits)


@pytest.fixture(scope="session")
def e():
    return Entries()


@pytest.fixture(scope="session")
def trace_of(tmp_path_factory):
    """Write one list of entries as a file for all ranks, or several as a folder of ranks."""

    def write(*ranks):
        folder = tmp_path_factory.mktemp("trace")
        for rank, entries in enumerate(ranks):
            name = f"{rank}.json" if len(ranks) > 1 else "trace.json"
            (folder / name).write_text(json.dumps(entries))
        return folder if len(ranks) > 1 else folder / "trace.json"

    return write


@pytest.fixture(scope="session")
def rows():
    """A table of a JSON report, by the value of one column."""
    return lambda report, table, key="op": {row[key]: row for row in report["tables"][table]}


@pytest.fixture(scope="session")
def findings():
    """The messages of a JSON report's findings with a code."""
    return lambda report, code: [f["message"] for f in report["findings"] if f["code"] == code]


class Fabric:
    """The environment that puts faults/sitecustomize.py into the ranks, and what it logged."""

    def __init__(self, folder, fault):
        self.folder = folder
        path = [str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")]
        self.env = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PLANTED_LOG": str(folder),
            "PLANTED_FAULT": fault,
        }

    def calls(self, rank):
        log = self.folder / f"{rank}.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def pids(self):
        return {self.calls(int(log.stem))[0]["pid"] for log in self.folder.iterdir()}


@pytest.fixture(scope="session")
def fabric(tmp_path_factory):
    return lambda fault="": Fabric(tmp_path_factory.mktemp("fabric"), fault)
