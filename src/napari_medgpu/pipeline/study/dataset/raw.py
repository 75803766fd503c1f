"""The scans of a raw BIDS dataset, each with its anatomy, events and field maps."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.io.metadata.sidecars import events_of, seconds
from napari_medgpu.io.names import stem
from napari_medgpu.pipeline.study.dataset.fieldmaps import FieldMaps
from napari_medgpu.pipeline.study.dataset.scans import Scan, Subject, fields_of, images_in, joined

_BEST_ECHO_SECONDS = 0.030
_FEWEST_DIFFUSION_VOLUMES = 7


def raw_subject(folder: Path) -> Subject:
    field_maps = FieldMaps(folder)
    anatomies = _magnitudes(images_in(folder, "anat", "T1w"))

    def completed(scan: Scan) -> Scan:
        source, notes = field_maps.for_scan(scan.path)
        of_visit = [path for path in anatomies if entities_of(path).get("ses", "") == scan.session]
        anatomy = next(iter(of_visit or anatomies), None)
        if len(of_visit) > 1:
            notes += (f"Of the visit's {len(of_visit)} T1-weighted scans, {stem(of_visit[0])} is used.",)
        return replace(scan, anatomy=anatomy, distortion=source, notes=scan.notes + notes)

    runs = _one_echo_each(_magnitudes(images_in(folder, "func", "bold")))
    diffusion = map(Scan.of, _magnitudes(images_in(folder, "dwi", "dwi")))
    return Subject(
        folder.name.removeprefix("sub-"),
        tuple(replace(completed(run), events=events_of(run.path)) for run in runs),
        # A shorter one is a reversed b = 0, which serves as a field map.
        tuple(completed(scan) for scan in diffusion if not 0 < scan.volumes < _FEWEST_DIFFUSION_VOLUMES),
    )


def _magnitudes(paths: list[Path]) -> list[Path]:
    return [path for path in paths if entities_of(path).get("part", "mag") == "mag"]


def _one_echo_each(paths: list[Path]) -> list[Scan]:
    """Echoes share their noise, so they must not count as runs."""
    echoes: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        echoes[joined(entities_of(path), without=["echo"])].append(path)

    def distance(path: Path) -> float:
        return abs((seconds(fields_of(path).get("EchoTime")) or 1.0) - _BEST_ECHO_SECONDS)

    scans = []
    for own in echoes.values():
        scan = Scan.of(min(own, key=distance) if len(own) > 1 else own[0])
        if len(own) > 1:
            note = f"Of {len(own)} echoes only {stem(scan.path)} is used, as the nearest to 30 ms."
            scan = replace(scan, notes=(note,))
        scans.append(scan)
    return scans
