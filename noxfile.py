"""Tests, checks and benchmarks. Plain `nox` runs the default tests."""

import os
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["tests"]

TORCH = os.environ.get("GPUPROBE_TEST_TORCH", "torch==2.13.0")
#: The Python of an environment of your own that has `.[test]`, as on a GPU host.
OWN_PYTHON = os.environ.get("GPUPROBE_TEST_PYTHON")
PYTHON = Path(OWN_PYTHON or ".nox/env/bin/python").absolute()
PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadfile"]
EXTENSIONS = "import gpuprobe_weight_check.kernels._native, gpuprobe_trace_prep.kernels._native"

# torch and Triton take 2 GB, so all sessions share one environment.
in_env = nox.session(venv_backend="none", requires=[] if OWN_PYTHON else ["env"])


def python(session: nox.Session, *arguments: str, **options) -> None:
    session.run(str(PYTHON), *arguments, external=True, **options)


def pytest(session: nox.Session, *arguments: str, **options) -> None:
    python(session, "-m", "pytest", *arguments, *session.posargs, **options)


def run_benchmarks(session: nox.Session, scripts: list[Path]) -> None:
    for script in scripts:
        python(session, str(script))


@nox.session(venv_backend="venv", reuse_venv=True)
def env(session: nox.Session) -> None:
    """Make the environment that the other sessions use."""
    # The pin goes first, so that the project's open range is already met.
    session.install(TORCH)
    # A failed compile does not fail the install, and would leave the last binary in use.
    session.run_install("find", "plugins", "-name", "_native*.so", "-delete", external=True)
    session.install(TORCH, "-e", ".[test,lint]")
    session.run("python", "-m", "compileall", "-q", "gpuprobe", "plugins")
    if shutil.which(os.environ.get("CC", "cc")):
        session.run("python", "-c", EXTENSIONS)


@in_env
def tests(session: nox.Session) -> None:
    """The default tests."""
    pytest(session, *PARALLEL)


@in_env
def slow(session: nox.Session) -> None:
    """The rarer cases that start many processes, and those that need network namespaces."""
    pytest(session, *PARALLEL, "-m", "slow")


@in_env
def download(session: nox.Session) -> None:
    """The tests on published models, on a real inference server and on real kernel libraries."""
    target = Path(".nox/libraries").absolute()
    pip = ["-m", "pip", "install", "--quiet"]
    python(session, *pip, "fastapi", "openai", "uvicorn")
    kernels = ["einops", "fla-core", "liger-kernel"]
    python(session, *pip, "--no-deps", "--upgrade", "--target", str(target), *kernels)
    pytest(session, "-m", "download", env={"PYTHONPATH": str(target)})


@in_env
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and the import rules."""
    python(session, "-m", "ruff", "check")
    python(session, "-m", "ruff", "format", "--check")
    python(session, "-m", "mypy")
    session.run(str(PYTHON.with_name("lint-imports")), external=True)


@in_env
def install(session: nox.Session) -> None:
    """Install from a wheel, an sdist and a git URL, with and without a C compiler, and run it."""
    pytest(session, "-m", "install", "tests/project")


@in_env
@nox.parametrize("release", ["3.6", "newest"])
def triton(session: nox.Session, release: str) -> None:
    """The autotune tests on the oldest and the newest Triton that is supported."""
    target = Path(f".nox/triton-{release}").absolute()
    # The interpreter of Triton 3.6 fails on NumPy 2.4.
    wanted = ["triton==3.6.*", "numpy<2.4"] if release == "3.6" else ["triton"]
    pip = ["-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", str(target)]
    python(session, *pip, *wanted)
    chosen = ["-m", "not download", "tests/autotune"]
    pytest(session, *PARALLEL, *chosen, env={"PYTHONPATH": str(target)})


@in_env
def bench(session: nox.Session) -> None:
    """The benchmarks: all, or those whose file name holds a given word (`-- weights`)."""
    scripts = sorted(Path("benchmarks").glob("bench_*.py"))
    words = session.posargs or [""]
    run_benchmarks(session, [s for s in scripts if any(word in s.name for word in words)])


@in_env
def gpu(session: nox.Session) -> None:
    """Every GPU test and benchmark. Fails where there is no card."""
    probe = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA card here')"
    python(session, "-c", probe)
    pytest(session, "-m", "gpu")
    run_benchmarks(session, sorted(Path("benchmarks").glob("bench_*gpu*.py")))
