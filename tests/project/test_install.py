"""gpuprobe runs outside its checkout, however it was installed. These install the last commit."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CC": "/absent/cc"}
# The bytes 0 to 255, as a safetensors file.
HEADER = b'{"t":{"dtype":"U8","shape":[256],"data_offsets":[0,256]}}'
CHECKPOINT = len(HEADER).to_bytes(8, "little") + HEADER + bytes(range(256))


def run(*argv, env=None, cwd=None):
    done = subprocess.run(
        argv, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    home = tmp_path_factory.mktemp("build")
    run("git", "clone", "-q", ROOT, home / "clone")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", home, home / "clone")
    return next(home.glob("*.tar.gz"))


@pytest.mark.parametrize("compiler", [True, False], ids=["compiler", "no-compiler"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed(sdist, tmp_path, source, compiler):
    home, env = tmp_path / "venv", {} if compiler else NO_COMPILER
    venv.create(home)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
    options = ["--no-deps", "--no-cache-dir"]
    if source == "wheel":
        run(*pip, "wheel", *options, "--wheel-dir", tmp_path, sdist, env=env)
    targets = {"sdist": sdist, "git": f"git+{ROOT.as_uri()}"}
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else targets[source]
    run(*pip, "install", *options, target, env=env)

    (packages,) = home.glob("lib/*/site-packages")
    assert all(path.name.startswith("gpuprobe") for path in packages.iterdir())
    assert len(list(packages.rglob("_native*.so"))) == (2 if compiler else 0)
    # The dependencies are borrowed from this environment, but not its editable gpuprobe.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = "import gpuprobe, gpuprobe_profile; print(gpuprobe.__file__, gpuprobe_profile.__file__)"
    assert run(home / "bin" / "python", "-c", where, cwd=tmp_path).count(str(packages)) == 2

    def gpuprobe(*arguments):
        return json.loads(run(home / "bin" / "gpuprobe", *arguments, "--json", cwd=tmp_path))

    (tmp_path / "t.safetensors").write_bytes(CHECKPOINT)
    checksum = gpuprobe("weights", "checksum", "t.safetensors")
    assert checksum["tables"]["tensors"][0]["digest"] == "521623cb64aa6761"
    assert (checksum["summary"]["kernel"] == "numpy") != compiler
    rows = gpuprobe("doctor")["tables"]["diagnostics"]
    assert any("compiler" in row["detail"] for row in rows) != compiler
    assert gpuprobe("demo")["summary"]["failed"] == 0
