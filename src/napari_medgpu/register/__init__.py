"""Aligning images, for any field."""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu.register.aligning import align
    from napari_medgpu.register.applying import apply, jacobian
    from napari_medgpu.register.distortion.operator import unwarp
    from napari_medgpu.register.following.operator import follow

__all__ = ["align", "apply", "follow", "jacobian", "unwarp"]

__getattr__, __dir__ = on_first_use(
    __name__,
    align="register.aligning",
    apply="register.applying",
    follow="register.following.operator",
    jacobian="register.applying",
    unwarp="register.distortion.operator",
)
