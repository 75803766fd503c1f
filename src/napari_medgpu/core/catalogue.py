"""The package's own operators, so that they can be listed without being imported."""

import sys
from typing import Any

COMMANDS = {
    "denoise": ("Remove noise, keeping edges, vessels and motion.", ["denoise.adaptive"]),
    "noise-map": ("Map the noise of a diffusion scan.", ["denoise.noise_map"]),
    "smooth": ("Smooth each volume with a Gaussian.", ["filters.smooth"]),
    "resample": ("Put an image on another grid.", ["filters.resample"]),
    "register": ("Align an image with another, or with a template.", ["register.align"]),
    "apply": ("Carry an image through a transform.", ["register.apply"]),
    "jacobian": ("Map the change of volume under a transform.", ["register.jacobian"]),
    "brain-mask": ("Find the brain in a head of any contrast.", ["anatomy.brain_mask"]),
    "correct-bias": ("Remove the shading that coils leave in an MR image.", ["anatomy.correct_bias"]),
    "unwarp": ("Correct EPI distortion, from a reversed image or a field map.", ["register.unwarp"]),
    "follow": ("Carry labels through a 4D scan; volumes and ejection fraction.", ["register.follow"]),
    "preprocess": ("Correct fMRI for slice timing and motion; smooth and detrend.", ["fmri.preprocess"]),
    "subject": ("Find task activity in one subject's fMRI, by permutation.", ["fmri.subject_test"]),
    "realtime": ("Analyse each fMRI volume as the scanner writes it.", ["fmri.follow_scan"]),
    "group": ("Test a linear model over subjects, by permutation.", ["fmri.group_test"]),
    "list-clusters": ("Name a test's clusters by an atlas, or list them at another level.", ["fmri.list_clusters"]),
    "regions": ("Measure images in the regions of an atlas, labels or spheres.", ["regions.measure"]),
    "dwi-preprocess": ("Correct a diffusion scan: noise, ringing, motion, distortion, bias.", ["dmri.preprocess"]),
    "fit": ("Fit a diffusion model in each voxel.", ["dmri.fit"]),
    "deconvolve": ("Find fibre orientation distributions, of one tissue or several.", ["dmri.deconvolve"]),
    "track": ("Follow fibres from seeds: FODs, a tensor, peaks or MCMC samples.", ["tracts.track"]),
    "density": ("Count the streamlines that pass through each voxel.", ["tracts.density"]),
    "connectome": ("Count the streamlines that join the regions of an atlas.", ["tracts.connectome"]),
    "bundle": ("Average a map over a bundle of streamlines.", ["tracts.measure"]),
    "profile": ("Measure a map along a bundle of streamlines.", ["tracts.profile"]),
    "cluster": (
        "Cluster voxels: tissues, parcels, fibre directions or k-means.",
        [f"cluster.{name}" for name in ("kmeans", "tissues", "parcels", "directions", "compress", "sweep", "predict")],
    ),
}
"""For each, its line in `medgpu --help`, and its operators."""
WITHOUT_COMMAND = ["filters.convolve", "render.light"]


def commands() -> dict[str, tuple[str, list[str]]]:
    """The package's own, and those that other modules have declared."""
    found = dict(COMMANDS)
    for name, declaration in _declared().items():
        if declaration.command and declaration.command not in found:
            found[declaration.command] = declaration.docstring.short_description, [name]
    return found


def operator_names() -> list[str]:
    own = [name for _, names in COMMANDS.values() for name in names]
    return list(dict.fromkeys([*own, *WITHOUT_COMMAND, *_declared()]))


def _declared() -> dict[str, Any]:
    module = sys.modules.get("napari_medgpu.core.operator")  # which takes too long to import for a list of commands
    return module.DECLARED if module else {}
