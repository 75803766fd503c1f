import contextlib
import csv
import io
from collections import namedtuple

import pytest

from napari_medgpu.cli import main
from napari_medgpu.pipeline.workers import client_of

Outcome = namedtuple("Outcome", "code out err rows")


@pytest.fixture(scope="package")
def scheduler():
    """The address of one real worker process, which the tests share so that it starts and compiles once."""
    with client_of(None, "cpu", 1, threads=2) as client:
        yield client.scheduler.address


@pytest.fixture
def batch(tmp_path, monkeypatch, request):
    """Runs `medgpu batch` into the folder `out`, and gives the summary's rows by scan too."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, shared=True):
        place = ["--scheduler", request.getfixturevalue("scheduler")] if shared else []
        out, err = io.StringIO(), io.StringIO()
        with pytest.raises(SystemExit) as stop, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main(["batch", "-o", "out", *map(str, arguments), *place])
        summary = tmp_path / "out" / "summary.tsv"
        lines = summary.read_text(encoding="utf-8").splitlines() if summary.exists() else []
        rows = csv.DictReader(lines, delimiter="\t")
        return Outcome(stop.value.code, out.getvalue(), err.getvalue(), {row.get("scan"): row for row in rows})

    return run
