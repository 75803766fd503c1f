"""Standard brains by name: the one that nilearn ships, and TemplateFlow's, which are downloaded on first use."""

import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.io.atomic import writing

MNI = "mni"
MNI_SPACE = "MNI152NLin2009aSym"
DOWNLOADED = ("MNI152NLin2009cAsym", "MNI152NLin6Asym")
"""fMRIPrep's space, and FSL's."""
NAMES = (MNI, MNI_SPACE, *DOWNLOADED)
Part: TypeAlias = Literal["t1", "gm", "wm"]

_BUNDLED_FILE = "datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
_SERVER = "https://templateflow.s3.amazonaws.com"
_TIMEOUT_SECONDS = 30
_MNI_CODE = 4  # NIfTI's


def is_template_name(name: object) -> bool:
    """Whether `template` takes it. Case does not matter."""
    return isinstance(name, str) and name.casefold() in map(str.casefold, NAMES)


def template(name: str = MNI) -> Volume:
    """Return a T1-weighted standard brain at 1 mm, which is 0 outside the brain and knows its space.

    Parameters
    ----------
    name : str
        ``"mni"`` is ICBM 2009a symmetric, which needs no download. ``"MNI152NLin2009cAsym"`` (fMRIPrep's) and
        ``"MNI152NLin6Asym"`` (FSL's) come from TemplateFlow on first use, and are kept in its folder.

    Examples
    --------
    >>> template("mni").known.space
    'MNI152NLin2009aSym'
    """
    if not is_template_name(name):
        raise MedGPUError(f"There is no template called {name!r}. Choose one of {', '.join(NAMES)}, or give a file.")
    space = next((space for space in DOWNLOADED if space.casefold() == name.casefold()), None)
    if space is None:
        return bundled("t1")
    head = _from_templateflow(space, "T1w")
    inside = head.mask_from(_from_templateflow(space, "desc-brain_mask"))
    return _in_space(head.with_data(np.asarray(head.data) * inside), space, space)


@cache
def bundled(part: Part) -> Volume:
    """Read nilearn's ICBM 2009a, or its grey or white matter, without importing nilearn, which takes seconds.

    All callers share the array, so it is read-only.
    """
    volume = load(bundled_path(part))
    data = np.asarray(volume.data)
    data.flags.writeable = False
    return _in_space(replace(volume, data=data), MNI_SPACE, "MNI template")


def bundled_path(part: Part) -> Path:
    package = find_spec("nilearn")
    path = Path(package.origin).parent / _BUNDLED_FILE.format(part) if package and package.origin else None
    if path is None or not path.exists():
        raise MedGPUError("The MNI template comes with nilearn, but was not found there. Install nilearn again.")
    return path


def _in_space(volume: Volume, space: str, name: str) -> Volume:
    header = replace(volume.header, sform_code=_MNI_CODE)
    return replace(volume, name=name, header=header).knowing(entities={"space": space})


def _from_templateflow(space: str, ending: str) -> Volume:
    name = f"tpl-{space}/tpl-{space}_res-01_{ending}.nii.gz"
    path = Path(os.environ.get("TEMPLATEFLOW_HOME") or Path.home() / ".cache" / "templateflow") / name
    if not path.exists() or not path.stat().st_size:  # TemplateFlow's own client leaves empty files as placeholders
        _download(f"{_SERVER}/{name}", path, space)
    return load(path)


def _download(address: str, path: Path, space: str) -> None:
    import gzip
    import http.client
    import urllib.request
    import zlib

    try:
        with urllib.request.urlopen(address, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
        gzip.decompress(content)  # a proxy's sign-in page or a truncated file must not be kept
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise MedGPUError(
            f"The template {space} is not on this computer, and could not be downloaded ({error}). "
            f"Connect to the internet, save {address} as {path}, or use {MNI}, which needs no download."
        ) from error
    with writing(path) as stage:
        stage(path).write_bytes(content)
