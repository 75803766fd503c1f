"""The installed version, which takes a moment to look up."""

from importlib.metadata import PackageNotFoundError, version

try:
    __version__ = version("napari-medgpu")
except PackageNotFoundError:  # run from a source tree
    __version__ = "unknown"
