"""The NIfTI header extension that holds what is known of an image."""

import struct
from typing import IO, Any

import nibabel

from napari_medgpu.core.volume import Volume
from napari_medgpu.io.metadata.known_text import LONGEST_TEXT, OPENING, known_text

_COMMENT = 6  # NIfTI's code for plain text
_MOST_EXTENSIONS = 16


def extension_bytes(volume: Volume, size: int = 0) -> bytes:
    """All that stands between the header and the voxels, padded to `size` bytes if it is shorter."""
    text = known_text(volume).encode()
    if not text:
        return bytes(max(size, 4))
    length = max(size - 4, -(-(len(text) + 8) // 16) * 16)
    return struct.pack("=4B2i", 1, 0, 0, 0, length, _COMMENT) + text.ljust(length - 8, b"\0")


def read_extension(file: IO[bytes], byte_order: str, room: int) -> bytes:
    """Our text, from a file that stands at the end of its header and has `room` bytes before its voxels."""
    if room < 4 or file.read(4)[:1] != b"\1":
        return b""
    room = min(room - 4, LONGEST_TEXT)
    for _ in range(_MOST_EXTENSIONS):
        if room < 16 or len(start := file.read(8)) < 8:
            break
        length, code = struct.unpack(f"{byte_order}2i", start)
        if not 8 < length <= room:
            break
        content = file.read(length - 8)
        if code == _COMMENT and content.startswith(OPENING.encode()):
            return content.rstrip(b"\0")
        room -= length
    return b""


def text_in(image: Any) -> bytes:
    """Our text, from a nibabel image."""
    return next((extension.content for extension in _ours(image)), b"").rstrip(b"\0")


def attach(image: Any, volume: Volume) -> None:
    """Make a nibabel image carry what is known of `volume`, if it is a NIfTI image."""
    if not isinstance(image.header, nibabel.Nifti1Header):
        return
    for extension in _ours(image):
        image.header.extensions.remove(extension)
    if text := known_text(volume):
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(_COMMENT, text.encode()))


def _ours(image: Any) -> list[Any]:
    extensions = getattr(image.header, "extensions", ())
    return [each for each in extensions if each.get_code() == _COMMENT and each.content.startswith(OPENING.encode())]
