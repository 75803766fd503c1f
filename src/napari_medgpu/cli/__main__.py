"""The `medgpu` program."""

import sys

from napari_medgpu.cli import is_operator, main
from napari_medgpu.cli.start import quick_end


def program() -> None:
    """A user's own model may leave a file open, which only Python's whole end would close."""
    words = sys.argv[1:]
    if is_operator(words) and not any(word.lower().endswith(".py") for word in words):
        with quick_end():
            main()
    else:
        main()


if __name__ == "__main__":
    program()
