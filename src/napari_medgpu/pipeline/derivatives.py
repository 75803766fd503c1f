"""The output as BIDS derivatives: a result's files under their names, and the files that describe the dataset."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import save
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.dicom.bids import harmless
from napari_medgpu.io.metadata.sidecars import sidecar_fields
from napari_medgpu.io.results.outputs import described
from napari_medgpu.pipeline.plan import Job, descriptions_of
from napari_medgpu.pipeline.records import SCRATCH, scratch_for
from napari_medgpu.pipeline.settings import write_settings
from napari_medgpu.pipeline.steps import Step
from napari_medgpu.version import __version__

SUMMARY = "summary.tsv"
SETTINGS = Path("code", "settings.json")
STUDY_SETTINGS = Path("code", "study.json")

_DESCRIPTION = "dataset_description.json"
_GENERATOR = "napari-medgpu"
_BIDS_VERSION = "1.10.0"
_IGNORED = """\
# BIDS has names for filtered scans, but none for the other maps and tables.
/summary.tsv
/regions.tsv
sub-*_*.*
!*_bold.*
!*_dwi.nii.gz
!*_dwi.json
!*_T[12]w.*
!*_FLAIR.*
"""


def check_ours(output: Path) -> None:
    """Refuse a folder whose description, summary or settings are another program's."""
    try:
        is_ours = json.loads((output / _DESCRIPTION).read_bytes())["GeneratedBy"][0]["Name"] == _GENERATOR
    except (OSError, ValueError, LookupError, TypeError):
        is_ours = (output / SCRATCH.parent).is_dir()
    if not is_ours and (present := [name for name in (_DESCRIPTION, SUMMARY, SETTINGS) if (output / name).exists()]):
        raise MedGPUError(f"{output} has a {present[0]} that no batch wrote. Choose another folder for the results.")


def describe(output: Path, chain: Sequence[Step]) -> None:
    names = ", then ".join(step.operator for step in chain)
    describe_dataset(output, f"{names}; see {SETTINGS.as_posix()}", _IGNORED)
    write_settings(chain, output / SETTINGS)


def describe_dataset(output: Path, summary: str, ignored_names: str) -> None:
    """What a user has added to the description, such as its authors, is kept."""
    path = output / _DESCRIPTION
    try:
        earlier = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        earlier = {}
    version = __version__
    generator = {"Name": _GENERATOR, "Version": version, "Description": summary}
    description = {"Name": output.name, "BIDSVersion": _BIDS_VERSION, "DatasetType": "derivative"} | earlier
    with writing(path) as stage:
        _write_json(stage(path), description | {"GeneratedBy": [generator]})
        if not (ignored := output / ".bidsignore").exists():
            stage(ignored).write_text(ignored_names, "utf-8")


@contextmanager
def staged(job: Job, result: Result) -> Iterator[tuple[dict[str, Path], dict[str, Any]]]:
    """Write a result out of sight. Gives its files by their BIDS names, and the description of its maps."""
    with scratch_for(job) as scratch:
        save(result, scratch)
        maps = json.loads((scratch / "result.json").read_bytes())["maps"]
        starts = job.name.of_maps([*result.maps, *result.tables, *result.outputs])
        filters = [step.declaration.image for step in job.steps]
        named = [(f"{starts[name]}.tsv", scratch / f"{name}.tsv") for name in result.tables]
        for name, entry in described(result.outputs).items():
            named.append((starts[name] + entry["file"].removeprefix(name), scratch / entry["file"]))
        for name, item in result.maps.items():
            start = starts[name]
            if item.kind == "image" and all(filters):
                start = job.name.of_image(" ".join(filters))
                describe_scan(job.scan, job.name.suffix, item.volume, scratch / f"{name}.json")
            sidecars = [ending for ending in (".json", ".bval", ".bvec") if (scratch / f"{name}{ending}").exists()]
            named += [(start + ending, scratch / f"{name}{ending}") for ending in (".nii.gz", *sidecars)]
            maps[name]["file"] = f"{start}.nii.gz"
        if len({name.casefold() for name, _ in named}) < len(named):
            raise MedGPUError("Two maps or contrasts differ only in case or punctuation, which BIDS drops. Rename one.")
        yield dict(named), maps


def describe_scan(source: Path, suffix: str, scan: Volume, sidecar: Path) -> None:
    """A filtered scan keeps what is known of its acquisition, which a later correction of distortion needs."""
    given: dict[str, Any] = {}
    for file in descriptions_of(source):
        with suppress(MedGPUError):
            given |= sidecar_fields(file)
    fields = harmless(given) | dict(scan.header.acquisition)
    if scan.known.steps("resampled"):  # its axes may be others
        fields = {key: value for key, value in fields.items() if not key.startswith("PhaseEncoding")}
    if scan.tr and suffix != "dwi":
        fields["RepetitionTime"] = scan.tr
    is_masked = any(step.action == "masked" or step.details.get("in_mask") for step in scan.history)
    fields["SkullStripped"] = given.get("SkullStripped") is True or is_masked
    _write_json(sidecar, fields | sidecar_fields(sidecar))


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
