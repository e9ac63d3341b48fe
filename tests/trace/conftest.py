import csv
import json
from collections import OrderedDict

import pytest

from gpuprobe_trace_prep import kernels
from gpuprobe_trace_prep.kernels import reference


@pytest.fixture(params=["c", "numpy"])
def backend(request, monkeypatch):
    """Run a test on each kernel path."""
    if request.param == "numpy":
        monkeypatch.setattr(kernels, "backend", reference)
    elif kernels.NATIVE_ERROR:
        pytest.skip("the C extension is not built")


@pytest.fixture(scope="session")
def samples(shared_data):
    return shared_data / "trace"


@pytest.fixture(scope="session")
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as they are, and a list as JSON Lines."""

    def save(content, name="in.txt"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def trace(cli):
    """The JSON report of a `trace` command, with its findings by code under "found"."""

    def run(*args, code=0, **options):
        result = cli("trace", *args, "--json", **options)
        assert result.code == code, result.stderr or result.stdout
        return {**result.json, "found": {f["code"]: f for f in result.json["findings"]}}

    return run


@pytest.fixture(scope="session")
def refused(cli):
    """The message of a `trace` command that must exit 2."""

    def run(*args):
        result = cli("trace", *args)
        assert result.code == 2, result.stdout
        assert "unexpected" not in result.stderr, result.stderr
        return " ".join(result.stderr.split())

    return run


@pytest.fixture
def prepare(trace, tmp_path):
    """Prepare a file; return the report and the rows, as other libraries read them."""

    def run(source, target, *options, name=None):
        output = tmp_path / (name or f"out.{target}")
        report = trace("prepare", source, "--format", target, "--to", output, "--force", *options)
        if target == "parquet":
            import pyarrow.parquet

            return report, pyarrow.parquet.read_table(output).to_pylist()
        lines = output.read_text().splitlines()
        return report, list(
            map(json.loads, lines) if target == "mooncake" else csv.DictReader(lines)
        )

    return run


@pytest.fixture
def bailian():
    """Two sessions, out of order, with ids that name a block's own tokens only."""
    keys = ["chat_id", "parent_chat_id", "timestamp", "input_length", "output_length", "hash_ids"]
    rows = [
        [10, -1, 100.0, 40, 5, [1, 2, 3]],
        [12, 10, 102.5, 64, 7, [1, 2, 4, 5]],
        [11, -1, 100.25, 48, 6, [6, 2, 4]],
        [13, 12, 110.0, 70, 8, [1, 2, 4, 5, 7]],
        [14, 11, 110.0, 10, 9, [8]],
    ]
    return [{**dict(zip(keys, row, strict=True)), "type": "text"} for row in rows]


@pytest.fixture(scope="session")
def naive_lru():
    """Hit blocks and tokens at one capacity, straight from each rule's definition."""

    def simulate(requests, block, capacity, rule):
        cache, hit_blocks, hit_tokens = OrderedDict(), 0, 0

        def touch(key):
            cache[key] = None
            cache.move_to_end(key)
            while len(cache) > capacity:
                cache.popitem(last=False)

        for length, own_ids in requests:
            ids = [tuple(own_ids[: index + 1]) for index in range(len(own_ids))]
            if rule == "flat":
                for index, key in enumerate(ids):
                    if key in cache:
                        hit_blocks += 1
                        hit_tokens += min(block, length - index * block)
                    touch(key)
                continue
            if rule == "engine":
                ids = ids[: length // block]
            hits = next((index for index, key in enumerate(ids) if key not in cache), len(ids))
            if rule == "engine":
                hits = min(hits, max(length - 1, 0) // block)
            hit_blocks += hits
            hit_tokens += min(hits * block, length)
            for key in reversed(ids):
                touch(key)
        return hit_blocks, hit_tokens

    return simulate
