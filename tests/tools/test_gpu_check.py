"""The GPU check itself, on the simulated driver and without the libraries that a bare GPU host lacks."""

import json
import os

import pytest

from tests.support.commands import ROOT, python

ABSENT = (
    "import sys; sys.modules.update(dict.fromkeys(['polygraphy', 'pypdfium2', 'pytest', 'rapidfuzz', {}]))\n"
)
SIMULATED = (
    "from tests import sim; from tests.sim import driver, tensorrt\n"
    "sim.install().reset(driver.SimulatedGpu())\n"
)
DRIVER_ONLY = "from tests.sim import driver; kept = driver.Driver(); kept.reset(driver.SimulatedGpu())\n"


def check(tmp_path, startup, *stages, flags=()):
    """`startup` runs in every Python process. A script that only runs its command stands for the sanitizer."""
    (tmp_path / "sitecustomize.py").write_text(startup)
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\n[ "$2" = racecheck ] && [ -e "$0.fails" ] && exit 9\nshift 4\nexec "$@"\n'
    )
    sanitizer.chmod(0o755)
    env = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    only = ["--only", *stages] if stages else []
    finished = python(
        ROOT / "tools" / "gpu_check.py", "--output", tmp_path / "out", "--small", *only, *flags, env=env
    )
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    print((tmp_path / "out" / "report.md").read_text(), (tmp_path / "out" / "log.txt").read_text()[-3000:])
    return finished.returncode, {name: stage["status"] for name, stage in report.items()}, report


def test_every_stage_passes_on_a_host_with_no_tensorrt(tmp_path):
    prepared = python(ROOT / "tools" / "gpu_check.py", "--prepare", tmp_path / "bundle", "--small")
    assert prepared.returncode == 0, prepared.stderr
    startup = ABSENT.format("'tensorrt_rtx'") + DRIVER_ONLY
    # The simulated clock does not see torch's work, so it must not count the kernels that replace that work.
    startup += "kept.microseconds |= dict.fromkeys(['matmul', 'norm_rows'], 0)"
    status, stages, report = check(tmp_path, startup, flags=["--bundle", tmp_path / "bundle"])
    assert (status, stages.pop("tensorrt"), set(stages.values()), len(stages)) == (
        0,
        "skipped",
        {"passed"},
        12,
    )
    on_torch = [name for name, stage in report.items() if stage["stand_in"]]
    assert on_torch == ["request", "fused", "full-size", "peers", "models", "speculation", "families"]
    assert (tmp_path / "out" / "report.md").read_text().count("torch stood in") == len(on_torch)
    assert report["gpu"]["figures"]["gpu"] == "Simulated GPU (sm89)"
    assert 1e-4 < report["request"]["figures"]["logit error"] < 0.04
    assert report["fused"]["figures"]["bf16, auto"].startswith("fused: they agree")
    assert report["attention"]["figures"]["4 rows over 40, difference"] < 0.02
    assert {"eager, our speed-up in decode", "compiled, our speed-up in decode"} < set(
        report["peers"]["figures"]
    )


@pytest.mark.slow
def test_every_stage_passes_with_tensorrt(tmp_path):
    status, stages, report = check(tmp_path, ABSENT.format("") + SIMULATED)
    assert (status, set(stages.values()), len(stages)) == (0, {"passed"}, 13)
    assert not any(stage["stand_in"] for stage in report.values())
    assert set(report["full-size"]["figures"]["graph, crop (ms)"]) == {
        "queue",
        "preprocess",
        "vision",
        "prefill",
        "decode",
    }


def test_stages_that_cannot_run_say_what_to_do(tmp_path):
    startup = ABSENT.format("'tensorrt_rtx'") + DRIVER_ONLY
    status, stages, report = check(tmp_path, startup, "tensorrt", "models")
    assert (status, set(stages.values())) == (0, {"skipped"}) and "--bundle" in report["models"]["reason"]
    assert "--only graph" in check(tmp_path, startup, "graph", flags=["--seconds", "1"])[2]["graph"]["reason"]


@pytest.mark.slow
def test_a_refusal_and_a_crash_each_fail_only_their_own_stage(tmp_path):
    (tmp_path / "compute-sanitizer.fails").touch()
    startup = (
        SIMULATED
        + "tensorrt.Runtime.refusal = 2\nimport os, sys\nif 'kernels' in sys.orig_argv[:5]: os._exit(7)\n"
    )
    status, stages, report = check(
        tmp_path, startup, "kernels", "graph", "tensorrt", "full-size", "sanitizer"
    )
    assert (status, list(stages.values())) == (1, ["failed", "failed", "skipped", "passed", "failed"])
    assert "UNSUPPORTED_CC" in report["tensorrt"]["reason"] and report["sanitizer"]["reason"] == "racecheck"
