"""Finding out whether a window can be opened. Qt aborts the whole process if it cannot, so another one tries first."""

import os
import subprocess
import sys

from napari_medgpu.errors import MedGPUError

_NO_BINDING = 3
_NO_OPENGL = 4
_TRIAL = f"""
import sys
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
try:
    from qtpy import QtGui, QtWidgets
except Exception as error:
    print(error, file=sys.stderr)
    sys.exit({_NO_BINDING})
application = QtWidgets.QApplication([])
sys.exit(0 if QtGui.QOpenGLContext().create() else {_NO_OPENGL})
"""
_VIRTUAL = "Run it on a desktop, or under xvfb-run with --screenshot."


def require_display() -> None:
    """Refuse to go on unless Qt can open a window with OpenGL."""
    named = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if (sys.platform == "linux" and not named) or os.environ.get("QT_QPA_PLATFORM") in ("offscreen", "minimal"):
        raise MedGPUError(f"napari needs a display, and there is none. {_VIRTUAL}")
    try:
        trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], capture_output=True, errors="replace", timeout=120)
    except subprocess.TimeoutExpired:
        raise MedGPUError(f"The display does not answer. {_VIRTUAL}") from None
    if trial.returncode == _NO_BINDING:
        raise MedGPUError(
            f"Qt cannot be loaded ({' '.join(trial.stderr.split())[-200:]}). "
            "Install napari-medgpu[qt] and, on Linux, Qt's system libraries."
        )
    if trial.returncode == _NO_OPENGL:
        raise MedGPUError("napari needs OpenGL, which this display lacks. Install a graphics driver, or Mesa.")
    if trial.returncode:
        raise MedGPUError(
            f"Qt cannot open the display{f' {named}' if named else ''}. "
            f"Check that it is running and that Qt's system libraries, such as libxcb-cursor0, are there. {_VIRTUAL}"
        )
