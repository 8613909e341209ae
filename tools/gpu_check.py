#!/usr/bin/env python3
"""Checks oar-trt on a real GPU, and times it.

    python tools/gpu_check.py --output report/                     on a host with TensorRT
    python tools/gpu_check.py --prepare bundle/                    anywhere with TensorRT, for a host without
    python tools/gpu_check.py --output report/ --bundle bundle/    on that host, where torch stands in for it

A run needs no network, real weights or install, and ends within 10 minutes. The most valuable stages come first.
Each runs in a process of its own, and report.md, report.json and log.txt are written as each one ends.
"""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / name) for name in (".", "tools", "plugins_cu", "runtime", "builder", "recipes")]
TOTAL_SECONDS = 570
MIN_SECONDS = 10  # a stage is not started with less left


class Stage(NamedTuple):
    function: str
    needs: str | None  # the stage that must not have failed. "engines" is `tensorrt`, or `gpu` with a bundle.
    seconds: int  # only to end one that hangs


STAGES = {
    "gpu": Stage("kernels:describe_gpu", None, 60),
    "kernels": Stage("kernels:against_twins", "gpu", 240),
    "tensorrt": Stage("models:tensorrt_loads", "gpu", 180),
    "request": Stage("models:whole_request", "engines", 400),
    "fused": Stage("fused:steps", "engines", 300),
    "full-size": Stage("timing:full_size", "engines", 400),
    "peers": Stage("peers:decode_against_transformers", "engines", 500),
    "models": Stage("models:against_transformers", "engines", 500),
    "speculation": Stage("models:speculation", "engines", 400),
    "attention": Stage("peers:attention_against_torch", "gpu", 120),
    "graph": Stage("kernels:graph_against_eager", "gpu", 60),
    "families": Stage("fused:other_families", "engines", 500),
    "sanitizer": Stage("kernels:under_sanitizer", "gpu", 3600),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--output", type=Path, metavar="DIR", help="run the stages, and write the report here")
    job.add_argument("--prepare", type=Path, metavar="DIR", help="write a bundle; this needs no GPU")
    parser.add_argument("--bundle", type=Path, metavar="DIR", help="what --prepare wrote")
    parser.add_argument("--only", nargs="+", choices=STAGES, help="these stages and no others")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keep the builds here for the next run")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for the whole run")
    parser.add_argument("--backend", choices=["rtx", "tensorrt"], default="rtx")
    parser.add_argument("--small", action="store_true", help="small sizes throughout, to try this script")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        return run_here(arguments)
    if arguments.bundle and not (arguments.bundle / "networks").is_dir():
        parser.error(f"{arguments.bundle} is not a bundle. Write one with --prepare.")

    with tempfile.TemporaryDirectory(prefix="oar-gpu-check-") as temporary:
        work = (arguments.work or Path(temporary)).absolute()
        declare_recipes(work)
        if arguments.output:
            return run_stages(arguments, work)
        sys.path[:0] = [*SOURCES, str(work)]
        os.environ["OAR_HOME"] = temporary
        importlib.import_module("gpu_stages.builds").prepare(arguments.prepare, work, arguments.small)
        return 0


def run_stages(arguments: argparse.Namespace, work: Path) -> int:
    arguments.output.mkdir(parents=True, exist_ok=True)
    deadline, report = time.monotonic() + arguments.seconds, dict[str, dict[str, Any]]()
    (arguments.output / "log.txt").write_text("")
    for name, stage in STAGES.items():
        if arguments.only and name not in arguments.only:
            continue
        started, needs = time.monotonic(), stage.needs
        if needs == "engines":
            needs = "gpu" if arguments.bundle else "tensorrt"
        outcome: dict[str, Any]
        if needs in report and report[needs]["status"] != "passed":
            advice = ". Without TensorRT, pass --bundle" if needs == "tensorrt" else ""
            outcome = {"status": "skipped", "reason": f"the {needs} stage did not pass{advice}"}
        elif deadline - started < MIN_SECONDS:
            outcome = {"status": "skipped", "reason": f"time ran out. Run again with --only {name}"}
        else:
            outcome = run_apart(name, arguments, work, min(stage.seconds, deadline - started))
            outcome["stand_in"] = stands_in(name, arguments)
        report[name] = outcome | {"seconds": round(time.monotonic() - started, 1)}
        print(f"{name:12} {outcome['status']:8} {outcome.get('reason', '')}", flush=True)
        write_report(arguments.output, report)
    return int(any(outcome["status"] == "failed" for outcome in report.values()))


def stands_in(name: str, arguments: argparse.Namespace) -> bool:
    return bool(arguments.bundle) and STAGES[name].needs == "engines"


def declare_recipes(work: Path) -> None:
    """Recipes are found through package metadata, which a bare checkout does not have."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
    lines = [f"{name} = {target}" for name, target in groups["oar_trt.recipes"].items()]
    (folder := work / "oar_checkout-0.dist-info").mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: oar-checkout\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("\n".join(["[oar_trt.recipes]", *lines]))


def run_apart(name: str, arguments: argparse.Namespace, work: Path, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-u", __file__, "--stage", name, "--output", str(work)]
    command += ["--backend", arguments.backend, *(["--small"] if arguments.small else [])]
    command += ["--bundle", str(arguments.bundle)] if stands_in(name, arguments) else []
    (result := work / f"{name}.json").unlink(missing_ok=True)
    paths = os.pathsep.join([*SOURCES, str(work), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths, "OAR_HOME": str(work), "HF_HUB_OFFLINE": "1"}
    with (arguments.output / "log.txt").open("a") as log:
        print(f"\n=== {name} ===", file=log, flush=True)
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            ending = f"its process ended with status {process.wait(max(seconds, 0))}"
        except subprocess.TimeoutExpired:
            ending = f"it ran past its {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    outcome = json.loads(result.read_text()) if result.exists() else {}
    if process.wait() or "status" not in outcome:
        return outcome | {"status": "failed", "reason": ending}
    return outcome


def run_here(arguments: argparse.Namespace) -> int:
    from gpu_stages import Bench, SkippedError

    bench = Bench(arguments.output, arguments.stage, arguments.backend, arguments.small, arguments.bundle)
    module, function = STAGES[arguments.stage].function.split(":")
    try:
        with (
            importlib.import_module("gpu_stages.torch_engines").standing_in()
            if bench.bundle
            else nullcontext()
        ):
            getattr(importlib.import_module(f"gpu_stages.{module}"), function)(bench)
        bench.finish("failed" if bench.failures else "passed", "; ".join(bench.failures))
    except SkippedError as reason:
        bench.finish("skipped", str(reason))
    except Exception as error:
        traceback.print_exc()
        bench.finish("failed", f"{type(error).__name__}: {error}")
    return 0


def write_report(folder: Path, report: dict[str, dict[str, Any]]) -> None:
    lines = ["# GPU check"]
    for name, outcome in report.items():
        lines += [
            "",
            f"## {name}: {outcome['status']} ({outcome['seconds']} s)",
            "",
            outcome.get("reason", ""),
        ]
        if outcome.get("stand_in"):
            lines += [
                "torch stood in for TensorRT, so only programs with no engine step have their real times.",
                "",
            ]
        lines += [f"- {key}: {value}" for key, value in outcome.get("figures", {}).items()]
    (folder / "report.md").write_text("\n".join(lines) + "\n", "utf-8")
    (folder / "report.json").write_text(json.dumps(report, indent=2), "utf-8")


if __name__ == "__main__":
    sys.exit(main())
