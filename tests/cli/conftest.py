import pytest

from napari_medgpu.cli import main


@pytest.fixture
def medgpu(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FSLOUTPUTTYPE", raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
