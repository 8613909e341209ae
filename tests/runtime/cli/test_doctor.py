"""`oar-run doctor` on sound and unsound machines. The GPU is the simulated one."""

import json
import sys

import pytest

from oar_plugins import PLUGINS, nvrtc
from oar_runtime.cli import diagnosis
from oar_runtime.devices.cuda import self_test
from oar_runtime.devices.cuda.driver import Gpu
from tests.sim import tensorrt as stand_in
from tests.support.commands import oar_run, python


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OAR_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(diagnosis, "LOW_DISK", 0)
    return tmp_path / "home"


def doctor(*flags):
    """All the checks by name, and those that did not pass."""
    result = oar_run("doctor", "--json", *flags)
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    amiss = {name: each["status"] for name, each in checks.items() if each["status"] in ("warning", "failed")}
    assert report["ok"] == ("failed" not in amiss.values()) == (result.exit_code == 0)
    assert all(checks[name]["remedy"] for name in amiss)
    return checks, amiss


def test_a_sound_machine(cuda, home):
    checks, amiss = doctor()
    assert not amiss and checks["kernels"]["status"] == checks["graph"]["status"] == "ok"
    assert "Simulated GPU (sm89), 8.0 of 8.0 GB free" in checks["card"]["detail"]
    assert cuda.calls["cuGraphLaunch"] == self_test.REPLAYS and not home.exists()
    assert {kernel.name for kernel in self_test.KERNELS} == set(PLUGINS)


@pytest.mark.parametrize("broken", self_test.KERNELS, ids=lambda kernel: kernel.name)
def test_a_kernel_that_does_nothing_is_named_alone(cuda, monkeypatch, broken):
    launch = Gpu.launch
    monkeypatch.setattr(Gpu, "launch", lambda *given: given[2] is broken or launch(*given))
    monkeypatch.setattr(self_test.SelfTest, "changed_by_graph", lambda self: [])
    checks, amiss = doctor()
    assert amiss == {"kernels": "failed"}
    assert f"from {broken.name} (" in checks["kernels"]["detail"]
    assert checks["kernels"]["detail"].count("(") == 1


def test_a_graph_that_loses_a_launch(cuda, monkeypatch):
    capture = Gpu.capture

    def losing(gpu, enqueue):
        return capture(gpu, lambda: (enqueue(), cuda.captures[int(gpu.stream)].pop()))

    monkeypatch.setattr(Gpu, "capture", losing)
    checks, amiss = doctor()
    assert amiss == {"graph": "failed"} and "--no-graph" in checks["graph"]["remedy"]


@pytest.mark.parametrize(
    ("function", "error", "check"),
    [
        ("cuDevicePrimaryCtxRetain", "OUT_OF_MEMORY", "card"),
        ("cuMemAlloc", "OUT_OF_MEMORY", "kernels"),
        ("cuLaunchKernel", "ILLEGAL_ADDRESS", "kernels"),
        ("cuGraphInstantiate", "NOT_SUPPORTED", "graph"),
    ],
)
def test_a_failing_call_is_a_finding(cuda, function, error, check):
    cuda.failures[function] = (0, error)
    checks, amiss = doctor()
    assert amiss == {check: "failed"} and error in checks[check]["detail"] and "graph" in checks


@pytest.mark.parametrize(
    ("card", "check", "remedy"),
    [(dict(driver=12080), "driver", "driver 580"), (dict(architecture=75), "card", "sm80")],
)
def test_an_old_driver_or_card(cuda, card, check, remedy):
    vars(cuda.gpu).update(card)
    checks, amiss = doctor()
    assert amiss == {check: "failed"} and remedy in checks[check]["remedy"]
    assert checks["kernels"]["status"] == "skipped"


def test_the_card_settles_which_tensorrt_to_install(cuda, monkeypatch):
    monkeypatch.setattr(diagnosis, "_self_test", lambda card: [])
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    checks, amiss = doctor()
    assert amiss == {"tensorrt-rtx": "failed"} and "install oar-trt`" in checks["tensorrt-rtx"]["remedy"]
    cuda.gpu.architecture = 90
    checks, amiss = doctor()
    assert amiss == {"tensorrt": "failed"} and "'oar-trt[tensorrt]'" in checks["tensorrt"]["remedy"]
    monkeypatch.setitem(sys.modules, "tensorrt", stand_in.trt)
    assert not doctor()[1]


def test_no_gpu_fails_only_when_one_is_asked_for():
    checks, amiss = doctor()
    assert amiss == {"card": "warning"} and "CUDA_VISIBLE_DEVICES" in checks["card"]["remedy"]
    assert doctor("--device=cuda")[1] == {"card": "failed"}
    assert not doctor("--device=cpu")[1]
    assert oar_run("doctor", "--device=gpu").exit_code == 2


def test_no_nvrtc(cuda, monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so.13 was not found")

    monkeypatch.setattr(nvrtc, "version", missing)
    checks, amiss = doctor()
    assert amiss == {"nvrtc": "warning"} and checks["kernels"]["status"] == "skipped"


def test_an_artifact_is_loaded(artifact, cuda, tmp_path):
    assert "loads on cuda:0" in doctor("--engine", artifact("glm-ocr"))[0]["engine"]["detail"]
    assert doctor("--engine", tmp_path, "--device=cpu")[1] == {"engine": "failed"}


def test_a_bare_machine_with_an_unwritable_cache(tmp_path):
    """In a process of its own, which has no simulated driver."""
    (tmp_path / "file\x1b").touch()
    script = (
        "import sys; sys.modules.update(tensorrt=None, tensorrt_rtx=None, ray=None)\n"
        "from oar_runtime.cli.main import main; main(['doctor'])"
    )
    finished = python("-c", script, env={"OAR_HOME": str(tmp_path / "file\x1b")})
    assert (finished.returncode, finished.stderr) == (0, "") and "\x1b" not in finished.stdout
    for phrase in ("warning  tensorrt-rtx", "warning  cache", "Set OAR_HOME", "ray: no", "skipped  kernels"):
        assert phrase in finished.stdout
