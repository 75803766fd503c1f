"""An emulated GPU whose arrays are as strict as CuPy's.

The plain emulator keeps NumPy arrays, so it hides host arrays among device ones, and copies that overtake a kernel.
`install` puts a stand-in for CuPy into the process for good, so this runs as a script, on the tiny jobs.
"""

import contextlib
import operator
import sys
import traceback
import types
from functools import partial
from pathlib import Path

import numpy as np
import scipy.special

from napari_medgpu.compute import devices
from napari_medgpu.compute.kernels import Kernels, with_defines
from napari_medgpu.filters import bank_cuda
from support import emulator
from support.kernel_jobs import tiny_jobs

faults = set()
functions_used = set()
stream = types.SimpleNamespace(is_busy=False)


def report(fault):
    place = [frame for frame in traceback.extract_stack() if "napari_medgpu" in Path(frame.filename).parts][-1]
    faults.add(f"{place.filename}:{place.lineno}: {fault}")


def unwrapped(value, allow_host=False):
    if isinstance(value, DeviceArray):
        return value.values
    if type(value) in (list, tuple):
        return type(value)(unwrapped(item, allow_host) for item in value)
    if isinstance(value, np.ndarray) and value.ndim and not allow_host:
        report("a host array among device arrays")
    return value


def wrapped(value):
    if isinstance(value, np.ndarray | np.generic):
        return DeviceArray(np.asarray(value))
    return tuple(map(wrapped, value)) if isinstance(value, tuple | list) else value


def on_device(function, allow_host=False):
    def call(*arguments, **options):
        options = {name: unwrapped(value, allow_host) for name, value in options.items()}
        result = function(*unwrapped(arguments, allow_host), **options)
        is_new = not (isinstance(result, np.ndarray) and arguments and _is_view(result, arguments[0]))
        stream.is_busy |= is_new
        return wrapped(result)

    return call


def _is_view(result, of):
    return isinstance(of, DeviceArray) and np.may_share_memory(result, of.values)


def waited(function):
    def call(array):
        stream.is_busy = False
        return function(array.values)

    return call


class DeviceArray:
    __array_priority__ = 100
    __hash__ = None
    device = contextlib.nullcontext()

    def __init__(self, values):
        self.values = values

    def __array__(self, *_, **__):
        raise TypeError("a device array cannot become a NumPy array implicitly")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return on_device(getattr(ufunc, method))(*arguments, **options)

    def __array_function__(self, function, _, arguments, options):
        functions_used.add(function.__name__)
        return on_device(function)(*arguments, **options)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        return on_device(operator.getitem, allow_host=True)(self, index)

    def __setitem__(self, index, value):
        stream.is_busy = True
        self.values[unwrapped(index, allow_host=True)] = unwrapped(value)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.values, name)
        if callable(found):
            return partial(on_device(getattr(np.ndarray, name), allow_host=name == "take"), self)
        return DeviceArray(found) if isinstance(found, np.ndarray) else found

    get = waited(np.copy)
    item = waited(np.ndarray.item)
    tolist = waited(np.ndarray.tolist)
    __bool__ = waited(bool)
    __float__ = waited(float)
    __int__ = waited(int)


ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"
OTHER_OPERATORS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"
for name in [prefix + name for prefix in ("", "r", "i") for name in ARITHMETIC] + list(OTHER_OPERATORS):
    setattr(DeviceArray, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))


class ArrayModule(types.ModuleType):
    ndarray = DeviceArray

    def __init__(self, name, like):
        super().__init__(name)
        self._like = like

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self._like, name)
        functions_used.add(f"{self.__name__}.{name}")
        if isinstance(found, types.ModuleType):
            return ArrayModule(f"{self.__name__}.{name}", found)
        if isinstance(found, type) or not callable(found) or name in ("finfo", "iinfo", "errstate"):
            return found
        return on_device(found, allow_host=name in ("asarray", "array"))


class StrictBackend(emulator.EmulatedBackend):
    xp = ArrayModule("cupy", np)

    def empty(self, shape, dtype=np.float32):
        return DeviceArray(super().empty(shape, dtype))

    def upload(self, array, dtype=None):
        if isinstance(array, DeviceArray):
            return self.xp.ascontiguousarray(array, dtype)
        return DeviceArray(np.array(array, dtype, order="C", ndmin=1))

    def download(self, array):
        return array.get()

    def synchronise(self):
        stream.is_busy = False

    def copy(self, source, target):
        if isinstance(source, DeviceArray) and not isinstance(target, DeviceArray) and stream.is_busy:
            report("a copy to the host that does not wait for the kernels")
        np.copyto(unwrapped(target, allow_host=True), unwrapped(source, allow_host=True), casting="unsafe")

    def recorded(self, work, *examples):
        return self.unrecorded(work)

    def load(self, source, **defines):
        plain = super().load(source, **defines)

        def launch(name, grid, block, packed, shared):
            stream.is_busy = True
            plain._launcher(name, grid, block, unwrapped(packed, allow_host=True), shared)

        return Kernels(with_defines(source, defines), launch, DeviceArray)


def install():
    sys.modules["cupy"] = StrictBackend.xp
    sys.modules["cupyx.scipy.special"] = ArrayModule("cupyx.scipy.special", scipy.special)
    bank_cuda.is_cupy = lambda array: False  # in place of cuFFT's plans
    devices.gpu_obstacle = lambda index: None
    devices.open_gpu = lambda index: StrictBackend()


if __name__ == "__main__":
    install()
    for job in tiny_jobs(*sys.argv[1:]):
        job("cuda")
    sys.exit("\n".join(sorted(faults)) or None)
