"""Published atlases by name. nilearn fetches each on first use, and keeps it in its data folder."""

from dataclasses import replace
from typing import Any

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume

FETCHERS: dict[str, tuple[str, dict[str, Any]]] = {
    "aal": ("aal", {"version": "SPM12"}),
    "aal3": ("aal", {"version": "3v2"}),
    "destrieux": ("destrieux_2009", {}),
    "harvard-oxford": ("harvard_oxford", {"atlas_name": "cortl-maxprob-thr25-1mm"}),
    "harvard-oxford-subcortical": ("harvard_oxford", {"atlas_name": "sub-maxprob-thr25-1mm"}),
    "juelich": ("juelich", {"atlas_name": "maxprob-thr25-1mm"}),
    **{f"schaefer-{count}": ("schaefer_2018", {"n_rois": count}) for count in range(100, 1001, 100)},
    **{f"yeo-{count}": ("yeo_2011", {"n_networks": count}) for count in (7, 17)},
}
"""By our name: nilearn's, after `fetch_atlas_`, and its arguments. All lie in MNI space."""


def is_atlas_name(text: str) -> bool:
    return text.lower() in FETCHERS


def fetch(name: str) -> tuple[Volume, dict[int, str]]:
    """An atlas's image, and its regions' names."""
    from nilearn import datasets

    name = name.lower()
    fetcher, arguments = FETCHERS[name]
    try:
        fetched = getattr(datasets, f"fetch_atlas_{fetcher}")(**arguments, verbose=0)
    except Exception as error:  # of the network, the disk or the archive
        raise MedGPUError(
            f"The atlas {name} is not on this computer yet, and could not be downloaded ({type(error).__name__}). "
            "Connect to the internet once, copy the folder nilearn_data from a computer that has it, or give a file."
        ) from error
    volume = replace(as_volume(fetched["maps"]), name=name, path=None)
    table = fetched["lut"]
    names = {int(label): str(text) for label, text in zip(table["index"], table["name"], strict=True) if int(label)}
    return volume.knowing(entities={"space": "MNI152"}), names
