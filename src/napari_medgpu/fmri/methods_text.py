"""A paragraph for a paper's methods section, written from what a permutation test's `Result` says was done."""

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.fmri.subject import methods as subject_methods
from napari_medgpu.stats.group import methods as group_methods
from napari_medgpu.stats.inference import ALPHA, least_p
from napari_medgpu.stats.reporting import methods_correction

_REFERENCES = dict(
    sorted((methods_correction.REFERENCES | group_methods.REFERENCES | subject_methods.REFERENCES).items())
)


def methods_text(result: Result, prefix: str = "", kind: str = "voxel", alpha: float = ALPHA) -> str:
    """How the contrast whose names start with `prefix` was tested and corrected, followed by the works cited."""
    if result.operator not in ("fmri.group_test", "fmri.subject_test") or "contrasts" not in result.settings:
        raise MedGPUError("A methods paragraph can be written only for a result of fmri.group_test or subject_test.")
    check_choice("The prefix", prefix, [name.removesuffix("null") for name in result.tables if name.endswith("null")])
    check_choice("The inference", kind, result.tables[f"{prefix}null"].columns)
    if alpha < (least := least_p(result.tables[f"{prefix}null"]["voxel"].to_numpy())):
        raise MedGPUError(f"These shuffles allow no p below {least:.2g}. Raise the level, or use more shuffles.")
    is_group = result.operator == "fmri.group_test"
    test = (group_methods.GroupMethods if is_group else subject_methods.SubjectMethods)(result, prefix)
    sentences = [*test.model(), *test.shuffling(), *test.correction(kind, alpha)]
    cited = [entry for key, entry in _REFERENCES.items() if any(f"{key})" in text for text in sentences)]
    return "\n\n".join([" ".join(sentences), "\n".join(cited)]) + "\n"
