"""The types of the options that many operators have."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Optional, Protocol, TypeAlias, Union

from nibabel.spatialimages import SpatialImage

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import COMPUTING, Between, Flag, Help, Label, Rare, Supplied
from napari_medgpu.core.result import Result
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume

if TYPE_CHECKING:
    import distributed
    from pandas import DataFrame


class Sliceable(Protocol):
    """A NumPy, CuPy or Dask array, or the like."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Any: ...


FileName: TypeAlias = str | os.PathLike[str]
_ImageForm: TypeAlias = Volume | FileName | SpatialImage | Sliceable

Image: TypeAlias = Annotated[_ImageForm, kinds.ImageFile()]
"""An array is in the order (t, z, y, x)."""
Images: TypeAlias = Annotated[_ImageForm | Sequence[_ImageForm], kinds.ImageFiles()]
Mask: TypeAlias = Annotated[_ImageForm | None, kinds.MaskFile()]
Filtered: TypeAlias = Any
"""An image in the form in which the input was given. A file name gives a `Volume`."""

TableForm: TypeAlias = Union[FileName, "DataFrame", Mapping[str, Any], Sequence[Any], Sliceable, None]
Table: TypeAlias = Annotated[TableForm, kinds.TableFile()]

_TransformForm: TypeAlias = Transform | Result | FileName
Transforms: TypeAlias = Annotated[_TransformForm | Sequence[_TransformForm], kinds.TransformFiles()]

Seed: TypeAlias = Annotated[int, Between(0), Rare, COMPUTING, Help("The same seed gives the same result.")]
Device: TypeAlias = Annotated[
    str,
    Supplied,
    Rare,
    COMPUTING,
    Flag("--device", "DEVICE"),
    Label(titles={"auto": "GPU if there is one", "cpu": "CPU", "cuda": "GPU"}),
    Help("cpu, cuda, cuda:N, or auto for a GPU if there is one. `medgpu doctor` says why one is not used."),
]
Client: TypeAlias = Annotated[
    Optional["distributed.Client"],
    Supplied,
    Help("A Dask client, as `connect` gives, among whose workers the job is shared. The result is that of one device."),
]
Reporter: TypeAlias = Annotated[
    ProgressCallback | None, Supplied, Help("Called as ``progress(done, total)``. It may raise to cancel.")
]
