"""The batch class, and all of `--ray` that needs no Ray."""

import json
import logging
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from oar_runtime import BatchParser, DeviceError, InputError, OarError
from oar_runtime.cli.shared import Setup
from oar_runtime.corpus import cluster
from oar_runtime.corpus.job import DocumentJob
from oar_runtime.devices.cuda.driver import CudaError, OutOfMemoryError
from oar_runtime.documents import InputOptions
from tests.support.commands import assert_one_error, oar_run
from tests.support.documents import EchoEngine, make_pdf, tree

PATHS = ["a/report.pdf", "b/report.pdf", os.fsdecode(b"caf\xe9.pdf"), "missing.pdf"]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, path in enumerate(map(Path, PATHS[:3])):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(make_pdf([f"one{index}", f"two{index}"]))


def test_rows_and_files_are_those_of_the_command(monkeypatch):
    monkeypatch.setattr(Setup, "load", lambda self: EchoEngine())
    command = ["parse", *PATHS, "--engine=.", "--dpi=72", "--max-new-tokens=9", "--overlay"]
    oar_run(*command, "--output=local")
    parser = BatchParser(EchoEngine, "batch", dpi=72.0, max_new_tokens=9, overlay=True)
    rows = parser({"path": np.array(PATHS, object)})
    assert tree(Path("batch")) == tree(Path("local"))
    assert rows["page"].tolist() == [1, 2, 1, 2, 1, 2, 0] and rows["markdown"][3].startswith("two1")
    assert [bool(error) for error in rows["error"]] == [False] * 6 + [True]
    assert rows["path"][4] == "caf\\udce9.pdf" and json.loads(rows["json"][4])["source"] == PATHS[2]
    assert not rows["resumed"].any() and parser({"path": PATHS[:1]})["resumed"].tolist() == [True, True]
    assert "6 already done" in oar_run(*command, "--output=batch").stderr
    empty = parser({"path": []})
    assert {name: column.dtype for name, column in empty.items()} == {n: c.dtype for n, c in rows.items()}


def test_it_loads_an_artifact(artifact, cuda):
    parser = BatchParser(artifact("glm-ocr"), column="file", pages=2, dpi=36, max_new_tokens=2)
    rows = parser({"file": PATHS[:1]})
    assert cuda.leaks() and (rows["page"].tolist(), rows["error"].tolist()) == ([2], [""])
    parser.close()
    assert not cuda.leaks()


def test_bad_batches_and_arguments():
    with pytest.raises(InputError, match="no column 'path', only item"):
        BatchParser(EchoEngine)({"item": PATHS})
    with pytest.raises(InputError, match="holds None"):
        BatchParser(EchoEngine)({"path": [None]})
    with pytest.raises(InputError, match="needs a folder"):
        BatchParser(lambda: pytest.fail("loaded"), overlay=True)


def test_reserved_names_hold_in_whatever_order_workers_come():
    BatchParser(EchoEngine, "ordered")({"path": PATHS})
    DocumentJob(PATHS, InputOptions(), output=Path("reversed")).reserve_names()
    BatchParser(EchoEngine, "reversed")({"path": PATHS[::-1]})
    assert tree(Path("reversed")) == tree(Path("ordered"))


def test_a_name_that_another_worker_is_just_taking_is_left_to_it():
    Path("out/report.pages").mkdir(parents=True)
    owner = json.dumps({"source": str(Path(PATHS[0]).resolve())})
    with FileLock("out/report.pages/.lock"):
        Path("signed").write_text(owner)
        signing = threading.Timer(0.2, os.rename, ["signed", "out/report.pages/oar-job.json"])
        signing.start()
        rows = BatchParser(EchoEngine, "out")({"path": PATHS[1:2]})
        signing.join()
    assert not rows["error"].any() and len(list(Path("out").glob("report-*.md"))) == 1


def work(folder, load=EchoEngine, output=None):
    worker = cluster.Worker(folder, load, {"output": output})
    return list(cluster.outcomes(worker({"path": [os.fsencode(path) for path in PATHS]})))


def test_a_worker_reads_from_the_commands_folder(tmp_path):
    expected = [page.to_dict() for page, _ in DocumentJob(PATHS, InputOptions()).run(EchoEngine())]
    os.chdir("a")
    assert [page.to_dict() for page, _ in work(tmp_path)] == expected


def test_what_would_end_a_local_run_ends_the_job(tmp_path):
    def load():
        raise DeviceError("No room.")

    with pytest.raises(OarError, match=r"^On .*: No room\.$"):
        work(tmp_path, load)
    with pytest.raises(OarError, match=r"no folder unshared\. Mount it"):
        work(tmp_path, output=Path("unshared"))


def test_a_workers_warnings_reach_the_command(tmp_path, caplog):
    def load():
        logging.getLogger("oar").warning("no graph")
        return EchoEngine()

    assert len(work(tmp_path, load)) == 7
    assert caplog.messages == ["no graph", f"On {os.uname().nodename}: no graph"]


def test_a_worker_whose_context_broke_leaves_its_work_to_a_new_one(tmp_path, monkeypatch):
    def fail(count):
        raise CudaError("cuGraphLaunch failed with CUDA_ERROR_ILLEGAL_ADDRESS")

    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit):
        work(tmp_path, lambda: EchoEngine(before=fail))


@pytest.mark.parametrize(
    "error", [OutOfMemoryError("cuMemAlloc failed"), InputError(str(CudaError("A quote")))]
)
def test_any_other_error_costs_only_its_page_whatever_it_says(error, tmp_path, monkeypatch):
    def fail(count):
        raise error

    monkeypatch.setattr(os, "_exit", sys.exit)
    pages = [page for page, _ in work(tmp_path, lambda: EchoEngine(before=fail)) if page.number]
    assert [page.error for page in pages] == [str(error)] * 6


NODES = [{"CPU": 8, "GPU": 2}, {"CPU": 4, "GPU": 1}, {"memory": 1}]


@pytest.mark.parametrize(
    ("nodes", "device", "workers", "pool", "warning"),
    [
        (NODES, "auto", None, (3, True), ""),
        (NODES, "cpu", None, (2, False), ""),
        (NODES, "cuda", 5, (5, True), "Ray has 3"),
        (NODES[2:], "cuda", 2, (2, True), "Ray has 0"),
        ([{"CPU": 2}], "auto", 2, (2, False), "Running on the CPU"),
    ],
)
def test_one_engine_to_a_gpu(nodes, device, workers, pool, warning, caplog):
    assert cluster.size_pool(nodes, device, workers, fixed=False) == cluster.WorkerPool(*pool)
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_a_pool_that_could_never_start_is_refused():
    with pytest.raises(InputError, match="Lower --workers"):
        cluster.size_pool(NODES, "auto", 4, fixed=True)
    with pytest.raises(DeviceError, match="Ray has no GPUs"):
        cluster.size_pool([{"CPU": 2}], "cuda", None, fixed=False)


def test_bad_flags_and_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def parse(*flags):
        return oar_run("parse", *flags, "--engine=.")

    assert "put --ray after the inputs" in parse("--ray", *PATHS[:2]).stderr
    assert "Add --ray" in parse(PATHS[0], "--workers=2").stderr
    assert_one_error(parse(PATHS[0], "--ray", "--device=cuda:1"), "CUDA_VISIBLE_DEVICES")
    assert_one_error(parse(PATHS[0], "--ray"), "pip install 'oar-trt[ray]'")
