from collections import namedtuple

import pytest

from napari_medgpu.cli import main

Outcome = namedtuple("Outcome", "code out err")


@pytest.fixture
def medgpu(capsys, tmp_path, monkeypatch):
    """Runs the command, given as arguments or one line, in an empty folder. Gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FSLOUTPUTTYPE", raising=False)

    def run(*arguments):
        arguments = arguments[0].split() if len(arguments) == 1 else arguments
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
