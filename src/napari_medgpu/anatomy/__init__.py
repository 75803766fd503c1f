"""Brain masks, bias fields and templates."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.anatomy.bias_correction import correct_bias
    from napari_medgpu.anatomy.masking import brain_mask
    from napari_medgpu.anatomy.templates import template

__all__ = ["brain_mask", "correct_bias", "template"]

__getattr__, __dir__ = on_first_use(
    __name__, brain_mask="anatomy.masking", correct_bias="anatomy.bias_correction", template="anatomy.templates"
)
