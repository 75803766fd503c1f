"""Small commands with the default device, beside `--device cpu`. They need `MEDGPU_TEST_DATA`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.commands import COMMANDS, arguments_of
from benchmarks.timing import Row, measure

_SMALL = ("`group", "`subject`", "`preprocess`", "`fit", "`denoise`", "`cluster")


def run(device: str, quick: bool) -> Iterator[Row]:
    if device == "cpu" or not (data := os.environ.get("MEDGPU_TEST_DATA")):
        yield {"job": "Small commands", "note": "not timed: they need a GPU, and scans in MEDGPU_TEST_DATA"}
        return
    with tempfile.TemporaryDirectory() as folder:
        start = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
        for job, command in COMMANDS.items():
            if job.startswith(_SMALL):
                default, on_cpu = (
                    measure(partial(start, [sys.executable, *arguments_of(command, data, own)]), 1 if quick else 3)
                    for own in ("auto", "cpu")
                )
                yield {
                    "job": job,
                    "seconds": default["seconds"],
                    "peer": "`--device cpu`",
                    "peer_seconds": on_cpu["seconds"],
                }
