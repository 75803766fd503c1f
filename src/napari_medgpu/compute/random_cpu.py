"""Counter-based random numbers for Numba kernels. They equal those of random.cuh."""

from typing import Any

from numpy import float32, int32, uint64

from napari_medgpu.compute.jit import inlined


@inlined
def uniforms(first: int, second: int, third: int, seed: int) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10 (Salmon et al. 2011) of a counter of three words, as four numbers strictly between 0 and 1."""
    word = uint64(0xFFFFFFFF)
    half = uint64(32)
    a = uint64(first)
    b = uint64(second)
    c = uint64(third)
    d = uint64(0)
    low = uint64(seed) & word
    high = uint64(seed) >> half
    for _ in range(10):
        one = uint64(0xD2511F53) * a
        other = uint64(0xCD9E8D57) * c
        a = (other >> half) ^ b ^ low
        b = other & word
        c = (one >> half) ^ d ^ high
        d = one & word
        low = (low + uint64(0x9E3779B9)) & word
        high = (high + uint64(0xBB67AE85)) & word
    return _unit(a), _unit(b), _unit(c), _unit(d)


@inlined
def _unit(bits: Any) -> Any:
    return (float32(int32(bits >> uint64(9))) + float32(0.5)) * float32(2.0**-23)
