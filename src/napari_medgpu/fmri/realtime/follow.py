"""`follow_scan`: a real-time session that is fed from an export folder or a replay."""

import threading
from collections.abc import Callable
from typing import Annotated, Any

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import MODEL, Above, Between, Flag, Label, NoField, NoFlag, Rare, Supplied, Unit, When
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Result
from napari_medgpu.core.types import Device, FileName, Image, Reporter
from napari_medgpu.fmri.options import Drift, Events, HeadRadius, HighPass, RepetitionTime, Response
from napari_medgpu.fmri.realtime.options import (
    FEEDBACK,
    SOURCE,
    Classes,
    Delay,
    LiveContrast,
    Motion,
    NoiseModel,
    Region,
    Smoothing,
    TrainEvents,
    TrainRuns,
    TrainSeconds,
    Volumes,
    Voxels,
)
from napari_medgpu.fmri.realtime.runner import Runner


@operator("fmri.follow_scan", command="realtime", in_batch=False)
def follow_scan(
    source: Annotated[Image, Flag("", "FOLDER|BOLD")],
    events: Events = None,
    contrast: LiveContrast = None,
    *,
    output: Annotated[FileName | None, kinds.Folder(), NoFlag, Label("Write to", empty="nowhere")] = None,
    tr: Annotated[RepetitionTime, Rare] = None,
    n_volumes: Volumes = None,
    reference: Annotated[Image | None, MODEL, Rare, Label(empty="the first volume")] = None,
    mask: Voxels = None,
    motion: Motion = True,
    head_radius: Annotated[HeadRadius, FEEDBACK] = None,
    fwhm: Smoothing = None,
    hrf: Response = "spm",
    drift: Drift = "cubic",
    high_pass: HighPass = 0.01,
    noise_model: NoiseModel = "ar",
    region: Region = None,
    delay: Delay = 4.0,
    classify: Classes = None,
    train_seconds: TrainSeconds = None,
    train_runs: TrainRuns = None,
    train_events: TrainEvents = None,
    motion_limit: Annotated[
        float | None, Above(0), Unit("mm"), FEEDBACK, Rare, Label("Alert at", empty="to suit the scan")
    ] = None,
    series: Annotated[
        str | int | None, SOURCE, Rare, Flag("--series", "N|newest|next"), Label(empty="the current or next run")
    ] = None,
    pattern: Annotated[str | None, SOURCE, Rare, Label("File names", empty="any")] = None,
    first: Annotated[int | None, Between(0), SOURCE, Rare, Label("First number", empty="0 or 1")] = None,
    timeout: Annotated[float, Above(0), Unit("s"), SOURCE, Rare, Label("End after")] = 30.0,
    wait: Annotated[bool, SOURCE, NoField] = True,
    speed: Annotated[float, Above(0), When(wait=True), SOURCE] = 1.0,
    callback: Annotated[Callable[[dict[str, Any]], object] | None, Supplied] = None,
    stop: Annotated[threading.Event | None, Supplied] = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Analyse each fMRI volume as the scanner writes it, for live maps and neurofeedback; or replay a finished run.

    Each volume adds a line to volumes.jsonl in the output folder. Ctrl-C ends the session well, and saves its result.
    A finished run that lies in the folder is passed over. An interrupted session that is started again with the same
    folders catches up, and repeats no line.

    Parameters
    ----------
    source
        The folder that gets a DICOM, NIfTI or Analyze file for each volume, or a run to replay.
    output
        This folder gets a line of volumes.jsonl for each volume, for a stimulus program to read, and the result so far.
    reference
        What motion is corrected to, by default the first volume. With it and the TR, everything is checked, and a
        classifier trained on earlier runs, before the scan begins.
    motion_limit
        The framewise displacement above which a volume raises the alert. By default 0.5, or less for a small head.
    series
        A DICOM series' number, newest for the run in the folder, or next for one that has yet to begin. By default the
        run that is being written or was interrupted, or else the next.
    pattern
        Only files with such names are read, as in "vol_#_*.nii". A # marks the number that counts the volumes.
    first
        The number of the file at time 0 of the events. By default 1, or 0 if there is such a file.
    timeout
        Once the scan has begun, so long without a volume ends the session.
    wait
        Without it, a replay runs as fast as it can, and a folder is read as it is now.
    speed
        How many times faster than the scanner a replay runs.
    callback
        Gets each volume's values, as they stand in the log.
    stop
        A `threading.Event`. Set it to end the session, and get its result.

    Returns
    -------
    Result
        The maps ``t``, ``effect`` and ``mask``, and the tables ``volumes``, ``motion`` and ``design``.

    References
    ----------
    Eklund et al. 2009, doi 10.1007/978-3-642-04268-3_123.
    """
    return Runner(**locals()).run()
