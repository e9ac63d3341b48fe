"""An oracle that shares no code with the plugin, and checkpoints saved by their own libraries."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

P = 0xC90FDAA22168CA7B


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def oracle():
    """The digest of bytes or of a tensor, in hex."""
    import torch

    def digest(data):
        if isinstance(data, torch.Tensor):
            dense = torch.empty(data.shape, dtype=data.dtype).copy_(data.detach())
            data = bytes(dense.untyped_storage()) if dense.numel() < 64 else _bytes(dense)
        return f"{int.from_bytes(data, 'little') % P:016x}"

    def _bytes(dense):
        return dense.reshape(-1).view(torch.uint8).numpy().tobytes()

    return digest


@pytest.fixture(params=["avx512", "avx2", "scalar", "numpy"])
def kernel(request, monkeypatch):
    from gpuprobe_weight_check.kernels import cpu

    if request.param not in cpu.PATHS:
        pytest.skip(f"no {request.param} kernel here")
    monkeypatch.setenv("GPUPROBE_WEIGHTS_KERNEL", request.param)
    return request.param


@pytest.fixture
def save(tmp_path):
    """Save tensors under a name whose extension picks the format."""
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    def write(name, tensors, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            dense = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
            safetensors.torch.save_file(dense, path, **options)
        elif path.suffix == ".dcp":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                writer = dcp.FileSystemWriter(path, sync_files=False, **options)
                dcp.save(tensors, storage_writer=writer, no_dist=True)
        else:
            torch.save(tensors, path, **options)
        return path

    return write


@pytest.fixture(scope="session")
def weights(cli):
    """The JSON report of a weights command, with `rows`: its tensors by name."""

    def run(*args, code=0):
        result = cli("weights", *args, "--json")
        assert result.code == code, result.stderr or result.json["findings"]
        rows = {row["name"]: row for row in result.json["tables"]["tensors"]}
        codes = [finding["code"] for finding in result.json["findings"]]
        return {**result.json, "rows": rows, "codes": codes}

    return run


@pytest.fixture(scope="session")
def refused(cli):
    """Assert that a weights command exits 2 with one message that holds all `words`."""

    def run(*args, words):
        result = cli("weights", *args)
        assert (result.code, result.stdout) == (2, ""), result.stdout
        assert "unexpected" not in result.stderr
        for word in words:
            assert str(word) in result.stderr

    return run


@pytest.fixture(scope="session")
def quantise():
    """Block-quantise matrices to FP8, by the definition. Returns codes, scales and bf16 values."""
    import torch

    def run(weight, block=(128, 128), factor=1.0, power_of_two=False):
        rows, columns = (range(0, n, b) for n, b in zip(weight.shape[-2:], block, strict=True))
        scales = torch.empty(*weight.shape[:-2], len(rows), len(columns))
        codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
        values = torch.empty(weight.shape, dtype=torch.bfloat16)
        for i, row in enumerate(rows):
            for j, column in enumerate(columns):
                at = ..., slice(row, row + block[0]), slice(column, column + block[1])
                scale = weight[at].abs().amax((-2, -1), keepdim=True) / 448 * factor
                scale = scale.log2().ceil().exp2() if power_of_two else scale
                scales[..., i, j] = scale[..., 0, 0]
                codes[at] = (weight[at] / scale).clamp(-448, 448).to(codes.dtype)
                values[at] = (codes[at].float() * scale).bfloat16()
        return codes, scales, values

    return run


@pytest.fixture(scope="session")
def run_script():
    """Run a script of this folder, and return what it printed."""

    def run(name, *args, env=None):
        argv = [sys.executable, "-P", Path(__file__).with_name(name), *map(str, args)]
        done = subprocess.run(
            argv, env={**os.environ, **(env or {})}, capture_output=True, text=True, timeout=500
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
