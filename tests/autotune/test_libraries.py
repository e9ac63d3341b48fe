"""The whole plugin on real kernel libraries, which `nox -s download` installs."""

import importlib.util
import json

import pytest

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("fla", "liger_kernel"))),
        reason="needs fla-core and liger-kernel",
    ),
]

EVERY_TUNER = """
import contextlib, gc, importlib, json, pkgutil
from triton.runtime.autotuner import Autotuner

made, construct = [], Autotuner.__init__
def counted(self, *args, **kwargs):
    construct(self, *args, **kwargs)
    made.append(self)
Autotuner.__init__ = counted
for name in ("fla", "liger_kernel.ops"):
    path = importlib.import_module(name).__path__
    for module in pkgutil.walk_packages(path, name + ".", lambda _: None):
        with contextlib.suppress(Exception):
            importlib.import_module(module.name)

import sys
from gpuprobe_autotune_report import collect_autotune_configs
from gpuprobe_autotune_report.fit.worker import Builder
from gpuprobe_autotune_report.probe.kernel import jitted_in
from gpuprobe_autotune_report.probe.source import Sources

# A module that failed half way is not loaded.
loaded = {id(getattr(module, "__dict__", None)) for module in sys.modules.values()}
made = [tuner for tuner in made if id(tuner.base_fn.__globals__) in loaded]
sources = Sources()
for tuner in made:
    tuner.cache[()] = tuner.configs[0]
    Builder(sources.functions).function(sources.digest(jitted_in(tuner)))
names = sorted([t.base_fn.__module__, t.base_fn.__name__] for t in made)
del made[:], tuner
gc.collect()
print(json.dumps([names, [[row["module"], row["kernel"]] for row in collect_autotune_configs()]]))
"""


def test_every_autotuner_is_found_once_and_its_source_rebuilds(python):
    defined, found = json.loads(python("-c", EVERY_TUNER).stdout.splitlines()[-1])
    print(len(found), "autotuners")
    assert len(defined) > 250
    assert found == defined


def test_the_whole_flow_on_fla(cli, run_job, jobs, tmp_path):
    first = run_job(jobs / "library.py", results=False)
    assert first.code == 0, first.stderr
    kernels = {"chunk_local_cumsum_scalar_kernel", "chunk_fwd_kernel_o"}
    assert {row["kernel"] for row in first.rows("configs")} == kernels
    trials = first.report["summary"]["benchmarked_configs"]
    assert trials > 4

    assert cli("autotune", "pin", first.folder, "--to", tmp_path / "pins.json").code == 0
    options = "--pins", tmp_path / "pins.json", "--strict"
    pinned = run_job(jobs / "library.py", options=options, results=False)
    assert (pinned.code, pinned.report["summary"]["benchmarked_configs"]) == (0, 0)
    assert cli("autotune", "diff", first.folder, pinned.folder, "--fail-on-change").code == 0

    options = "--target=sm_80,sm_89,sm_90", "--no-cache", "--json"
    fit = cli("autotune", "fit", first.folder, *options).json
    print(first.report["summary"], fit["summary"])
    assert len(fit["tables"]["fit"]) == 3 * trials
    assert all(row["shared_bytes"] is not None for row in fit["tables"]["fit"])
