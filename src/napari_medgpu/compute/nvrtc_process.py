"""Handing CUDA source to an `nvrtc_worker`."""

import marshal
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import TypeAlias

from napari_medgpu.compute import nvrtc_worker

Compiler: TypeAlias = Callable[[str, Sequence[str]], bytes]
"""Gives the machine code of a source with these options, or nothing if it does not compile."""


@contextmanager
def compiler_process() -> Iterator[Compiler]:
    """With the copy of NVRTC that CuPy uses. It is for one thread."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path))
    command = [sys.executable, "-I", "-S", nvrtc_worker.__file__, str(library)]
    search = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"  # NVRTC opens a second library beside itself
    environment = os.environ | {search: os.pathsep.join(filter(None, [str(library.parent), os.environ.get(search)]))}
    with Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:
        requests, answers = process.stdin, process.stdout
        assert requests
        assert answers

        def compile_source(source: str, options: Sequence[str]) -> bytes:
            marshal.dump((source, tuple(options)), requests)
            requests.flush()
            return bytes(marshal.load(answers))

        yield compile_source
