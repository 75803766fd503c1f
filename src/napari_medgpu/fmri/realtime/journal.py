"""What a live session keeps on disk: a line for each volume, the results so far, and how to know the run again."""

import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.old_runs import EarlierSession
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.results.folder import check_result_folder, write_result

LOG = "volumes.jsonl"
STATE = "realtime.json"
LOG_FORMAT = 1
"""The version of a line's fields (docs/formats.md)."""

_REST = 0.003  # seconds between a table's pieces, each of which takes about half of that


def as_line(values: Mapping[str, Any]) -> str:
    return json.dumps(values, allow_nan=False) + "\n"


class Journal:
    """Lines are written at once. Results are saved in a thread, and only the latest if they come faster than that."""

    def __init__(self, folder: Path) -> None:
        if image_suffix(folder):
            raise MedGPUError(f"{folder} is named like an image, but the output is a folder. Rename it.")
        check_result_folder(folder)
        self.folder = folder
        self.notes: list[str] = []
        self.state: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self.state = dict(json.loads((folder / STATE).read_bytes()))
        if "first_volume" not in self.state and (folder / STATE).exists() and not (folder / LOG).exists():
            raise MedGPUError(f"{folder} holds a {STATE} that no session wrote. Move it, or choose another folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._log = (folder / LOG).open("a+b", buffering=0)
        except OSError as error:
            raise MedGPUError(f"Cannot write {folder / LOG}: {error.strerror}. Choose another place.") from error
        self._claim()
        self.earlier, self._intact = self._read()
        self._is_failing = False
        self._latest: Result | None = None
        self._is_closing = False
        self._changed = threading.Condition()
        self._saving = threading.Lock()
        self._saver = threading.Thread(target=self._keep_saving, name="medgpu saving", daemon=True)
        self._saver.start()

    def check_folder(self) -> None:
        """Refuse the folder before the scan begins, if the results would replace a file that no result lists."""
        check_result_folder(self.folder, ("t", "F", "effect", "mask"), ("volumes", "motion", "design"))

    def earlier_session(self) -> EarlierSession:
        saved = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.folder / "result.json").read_bytes())["summary"]
            saved = int(summary["volumes"] + summary["unaligned"])
        return EarlierSession(
            series=self.state.get("series"),
            order=[line["index"] for line in self.earlier],
            files=frozenset(str(line.get("file")) for line in self.earlier),
            is_saved=saved >= len(self.earlier),
        )

    def open_run(self, identity: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The lines so far, if this run is the one in the folder. Any other is moved to a folder within."""
        with self._changed:
            self._latest = None
        with self._saving:
            try:
                if self.state != identity:
                    self._set_aside()
                    self.earlier = []
                    self._intact = 0
                    self.state = dict(identity)
                self._log.truncate(self._intact)  # a crash may have left half a line
            except OSError as error:
                raise MedGPUError(f"Cannot write in {self.folder}: {error.strerror}. Choose another place.") from error
            self._write_state()
        return self.earlier

    def finish_run(self) -> None:
        """The same run is not taken up again, but begun anew."""
        self.state["finished"] = True
        self._write_state()

    def write(self, values: Mapping[str, Any]) -> None:
        line = as_line(values).encode()
        try:
            if self._log.write(line) != len(line):
                raise OSError(0, "the disk is full")
            self._intact += len(line)
        except OSError as error:
            with suppress(OSError):
                self._log.truncate(self._intact)
            self._fail(f"Cannot write {self.folder / LOG}: {error.strerror}.")

    def save(self, result: Result) -> None:
        with self._changed:
            self._latest = result
            self._changed.notify()

    def close(self, result: Result | None) -> None:
        """Save the last result in this thread, so that a failure is raised."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._saver.join()
        with self._log:
            if result is not None:
                self._save_now(result)
        with suppress(OSError):
            if not (self.folder / LOG).stat().st_size:
                (self.folder / LOG).unlink()

    def _keep_saving(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closing or self._latest is not None)
                if self._is_closing:
                    return
            with self._saving:
                with self._changed:
                    result = self._latest
                    self._latest = None
                try:
                    with suppress(OSError):
                        os.fsync(self._log.fileno())
                    if result is not None:
                        self._save_now(result)
                except MedGPUError as error:
                    self._fail(str(error))

    def _save_now(self, result: Result) -> None:
        write_result(result, self.folder, self._rest)

    def _rest(self) -> None:
        """A volume that comes during a save must not wait for tables that grow with the run."""
        if not self._is_closing:
            time.sleep(_REST)

    def _fail(self, message: str) -> None:
        if not self._is_failing:
            self.notes.append(f"{message} The feedback goes on.")
        self._is_failing = True

    def _claim(self) -> None:
        """The system drops the lock when its process dies. Windows's locks would keep out the log's readers."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._log.close()
                raise MedGPUError(f"Another session is writing to {self.folder}. Stop it, or choose another.") from None
            except OSError:  # a share without locks
                pass

    def _read(self) -> tuple[list[dict[str, Any]], int]:
        self._log.seek(0)
        lines = []
        size = 0
        for line in self._log.read().split(b"\n")[:-1]:
            try:
                values = json.loads(line)
                if values["format"] != LOG_FORMAT or not isinstance(values["index"], int):
                    raise ValueError
            except (ValueError, KeyError, TypeError):
                self.state = {}  # not as it was written, so it is set aside whole
                break
            lines.append(values)
            size += len(line) + 1
        return lines, size

    def _write_state(self) -> None:
        with writing(self.folder / STATE) as stage:
            stage(self.folder / STATE).write_text(json.dumps(self.state, indent=2) + "\n", encoding="utf-8")

    def _set_aside(self) -> None:
        self._log.seek(0)
        if not (content := self._log.read()):
            return
        names = [STATE]
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((self.folder / "result.json").read_bytes())
            names += [*(f"{name}.nii.gz" for name in saved["maps"]), *(f"{name}.tsv" for name in saved["tables"])]
            names.append("result.json")
        aside = next(path for n in itertools.count(1) if not (path := self.folder / f"earlier-{n}").exists())
        aside.mkdir()
        (aside / LOG).write_bytes(content)  # copied, since a stimulus program may have it open already
        for name in names:
            if (self.folder / name).is_file() and (self.folder / name).resolve().is_relative_to(self.folder.resolve()):
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).replace(aside / name)
        self.notes.append(f"The log and results of an earlier session were moved to {aside}.")
