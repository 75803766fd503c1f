"""Aligning images, for any field."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.register.applying import apply, jacobian
    from napari_medgpu.register.distortion.operator import unwarp

__all__ = ["apply", "jacobian", "unwarp"]

__getattr__, __dir__ = on_first_use(
    __name__,
    apply="register.applying",
    jacobian="register.applying",
    unwarp="register.distortion.operator",
)
