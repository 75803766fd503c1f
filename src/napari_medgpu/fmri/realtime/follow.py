"""`follow_scan`: a real-time session that is fed from an export folder or a replay."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.fmri.realtime.runner import Runner
from napari_medgpu.io import ImageLike
from napari_medgpu.result import Result


def follow_scan(
    source: ImageLike,
    events: Any = None,
    contrast: Any = None,
    *,
    output: str | os.PathLike[str] | None = None,
    tr: float | None = None,
    n_volumes: int | None = None,
    reference: ImageLike | None = None,
    mask: ImageLike | None = None,
    motion: bool = True,
    head_radius: float | None = None,
    fwhm: float | None = None,
    hrf: str = "spm",
    drift: str = "cubic",
    high_pass: float = 0.01,
    noise_model: str = "ar",
    region: ImageLike | None = None,
    delay: float = 4.0,
    classify: str | Sequence[str] | None = None,
    train_seconds: float | None = None,
    train_runs: Any = None,
    train_events: Any = None,
    motion_limit: float | None = None,
    series: str | int | None = None,
    pattern: str | None = None,
    first: int | None = None,
    timeout: float = 30.0,
    wait: bool = True,
    speed: float = 1.0,
    callback: Callable[[dict[str, Any]], object] | None = None,
    stop: threading.Event | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Analyse each volume as the scanner writes it, or replay a finished run at its TR.

    Options that are not listed here are those of `RealTimeSession`, and so is the result.

    Parameters
    ----------
    source : folder or 4D image
        The folder gets a file for each volume: DICOM mosaics, enhanced DICOM, NIfTI or Analyze.
    output : folder, optional
        Gets a line of ``volumes.jsonl`` for each volume, and the result so far. An interrupted session that is started
        again with the same one catches up, and repeats no line.
    n_volumes : int, optional
        The session ends after this many.
    reference : image, optional
        What motion is corrected to, by default the first volume. With it and the TR, everything is checked, and a
        classifier trained on earlier runs, before the scan begins.
    motion_limit : float, optional
        The framewise displacement, in mm, above which a volume's ``motion_alert`` is true. By default 0.5 for a
        human head, and less for a smaller one.
    series : int or str, optional
        By default a run that lies in the folder is followed only if it is still being written, or if the session in
        `output` was interrupted in it; otherwise a new one is awaited. "newest" follows what is there, and "next" only
        a run that has yet to begin. A DICOM series may be named by its number.
    pattern : str, optional
        Only files with such names are read, as in ``"vol_#_*.nii"``. A # marks the number that counts the volumes.
    first : int, optional
        The number of the file at time 0 of the events. By default 1, or 0 if there is such a file.
    timeout : float
        Once the scan has begun, this many seconds without a volume end the session.
    wait : bool
        If false, a replay runs as fast as it can, and a folder is read as it is now.
    speed : float
        How many times faster than the scanner a replay runs.
    callback : callable, optional
        Gets each volume's values, as they stand in the log.
    stop : threading.Event, optional
        Set it to end the session, and get its result.
    """
    return Runner(**locals()).run()
