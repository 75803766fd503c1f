"""Turns a SymPy model into float32 code for both devices, and into array code. No name of the user's reaches it.

Each function reads one or two arrays and fills another:

- `prepare(state, hoisted)` runs once a step, and `evaluate(hoisted, row, out)` then gives the signal and its
  derivatives for one row of the table. Here a state holds the parameters and then, for each axis, its unit vector and
  two tangents. An axis's derivatives are along those tangents, so that no direction is a pole. Where axes come in
  pairs, the second is the first tangent, and a third derivative is for turning it about the first.
  `hoisted` begins with each constraint, which must not be negative, followed by its derivatives.
- `prepare_signal` and `signal_at` do the same without any derivatives, for a state without tangents.
- `rician(state, out)` is `rician_misfit` of three numbers, `expectation` is `rician_expectation` of the same, and
  `excess` is `rician_excess` of two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol

from napari_medgpu.dmri.generation.model_code import ModelCode
from napari_medgpu.dmri.generation.printers import ArrayPrinter, CudaPrinter, FastCudaPrinter, NumbaPrinter
from napari_medgpu.dmri.generation.program import Program
from napari_medgpu.dmri.models import expressions
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.models.primitives import rician_excess, rician_expectation, rician_misfit
from napari_medgpu.dmri.models.vocabulary import symbol_for

_NUMBA_HEAD = """\
from napari_medgpu.compute.numba_internals import traced
"""

_ARRAY_HEAD = """\
from napari_medgpu.dmri.generation.model_code import special
from napari_medgpu.dmri.models.stick import stick_moment
"""


class _Function(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    output: str
    steps: list[tuple[Symbol, Expr]]
    results: Sequence[Expr]
    is_fast: bool = False

    def cuda(self) -> str:
        printer = FastCudaPrinter() if self.is_fast else CudaPrinter()
        arguments = "".join(f"const float* {name}, " for name in self.inputs)
        body = printer.body(self.steps, self.output, self.results)
        return f"__device__ __forceinline__ void {self.name}({arguments}float* {self.output}) {{\n{body}\n}}\n"

    def numba(self) -> str:
        body = NumbaPrinter().body(self.steps, self.output, self.results)
        return f"\n@traced.traced\ndef {self.name}({', '.join(self.inputs)}, {self.output}):\n{body}\n"

    def arrays(self) -> str:
        body = ArrayPrinter().body(self.steps, self.output, self.results)
        head = f"\ndef {self.name}(xp, {', '.join(self.inputs)}):\n    {self.output} = {{}}"
        return f"{head}\n{body}\n    return list({self.output}.values())\n"


def generate(layout: Layout, signal: Expr, limits: list[Expr], derived: list[Expr]) -> ModelCode:
    """Differentiate a model and print it."""
    parameters, cosines, measurement = (
        list(sympy.symbols(f"{letter}:{len(names)}"))
        for letter, names in (("p", layout.names), ("c", layout.axes), ("m", layout.columns))
    )
    in_units = [symbol * sympy.Rational(item.size) for symbol, item in zip(parameters, layout.parameters, strict=True)]
    names = map(symbol_for, [*layout.names, *layout.axis_names, *layout.columns])
    done = dict(zip(names, [*in_units, *cosines, *measurement], strict=True))
    vectors = sympy.Matrix(len(cosines), 3, sympy.symbols(f"a:{3 * len(cosines)}"))
    done |= zip(map(symbol_for, layout.component_names), vectors, strict=True)
    signal = expressions.plain(signal, done)
    limits = [expressions.plain(limit, done) for limit in limits]
    gradient = sympy.Matrix(measurement[1:4])

    def slopes(expr: Expr) -> list[Expr]:
        return [
            sympy.S.Zero if item.is_constant else _slope(expr, symbol, item.lower / item.size, item.upper / item.size)
            for symbol, item in zip(parameters, layout.parameters, strict=True)
        ]

    def turned(axis: int, towards: sympy.Matrix) -> Expr:
        """The slope by way of an axis's own components, which few models use."""
        pairs = zip(vectors[axis, :], towards, strict=True)
        return sympy.Add(*(_slope(signal, part, -1, 1) * step for part, step in pairs if part in used))

    used = signal.free_symbols
    alone = Program([*parameters, *vectors], measurement, dict(zip(cosines, vectors * gradient, strict=True)))
    signal_functions = _stages(alone, ("prepare_signal", "signal_at"), limits, [signal], is_fast=True)

    state = list(parameters)
    projections = {}
    turns = []
    for index in range(0, len(cosines), 1 + layout.twists):
        frame = sympy.Matrix(3, 3, sympy.symbols(f"t{index}_:9"))
        frame[: 1 + layout.twists, :] = vectors[index : index + 1 + layout.twists, :]
        state += list(frame)
        along, first, second = frame * gradient
        projections[cosines[index]] = along
        slope = _slope(signal, cosines[index], -1, 1)
        if layout.twists:
            projections[cosines[index + 1]] = first
            across = _slope(signal, cosines[index + 1], -1, 1)
            rolled = turned(index, frame[1, :]) - turned(index + 1, frame[0, :])
            turns += [
                slope * cosines[index + 1] - across * cosines[index] + rolled,
                slope * second + turned(index, frame[2, :]),
                across * second + turned(index + 1, frame[2, :]),
            ]
        else:
            turns += [slope * first + turned(index, frame[1, :]), slope * second + turned(index, frame[2, :])]
    whole = Program(state, measurement, projections)
    whole.columns += alone.columns  # one table serves both, and the signal alone reads only its first columns
    walls = [part for limit in limits for part in (limit, *slopes(limit))]
    functions = _stages(whole, ("prepare", "evaluate"), walls, [signal, *slopes(signal), *turns])

    three = sympy.symbols("x:3")
    kernels = [
        *functions,
        *signal_functions,
        _straight("rician", three, [rician_misfit(*three)], is_fast=True),
        _straight("expectation", three, rician_expectation(*three), is_fast=True),
        _straight("excess", three[:2], [rician_excess(*three[:2])], is_fast=True),
    ]
    constants = {
        "N_PARAMETERS": len(parameters),
        "N_AXES": len(cosines) // (1 + layout.twists),
        "TWISTS": int(layout.twists),
        "N_FREE": len(layout.freedoms),
        "N_STORED": layout.stored,
        "N_LIMITS": len(limits),
        "N_COLUMNS": len(whole.columns),
        "N_HOISTED": len(whole.hoisted),
        "N_SIGNAL_COLUMNS": len(alone.columns),
        "N_SIGNAL_HOISTED": len(alone.hoisted),
    }
    in_users_units = dict(zip(map(symbol_for, layout.names), parameters, strict=True))
    on_arrays = [
        *functions,
        _straight("tabulate", measurement, whole.columns),
        _straight("limits", parameters, limits),
        _straight("derive", parameters, [expressions.plain(item, in_users_units) for item in derived]),
    ]
    return ModelCode(
        layout=layout,
        operations=sum(max(1, len(value.args) - 1) for _, value in alone.per_measurement),
        cuda="".join(f"constexpr int {name} = {value};\n" for name, value in constants.items())
        + "\n".join(map(_Function.cuda, kernels)),
        numba=_NUMBA_HEAD
        + "".join(f"{name} = {value}\n" for name, value in constants.items())
        + "\n".join(map(_Function.numba, kernels)),
        arrays=_ARRAY_HEAD + "\n".join(map(_Function.arrays, on_arrays)),
    )


def _slope(expr: Expr, unknown: Symbol, lower: float, upper: float) -> Expr:
    slope = expressions.derivative(expr, unknown)
    if expressions.unsupported_part(slope) is None:
        return slope
    return expressions.difference_quotient(expr, unknown, lower, upper)


def _stages(
    program: Program, names: tuple[str, str], leading: list[Expr], outputs: list[Expr], *, is_fast: bool = False
) -> list[_Function]:
    """The function that runs once a step, whose results begin with `leading`, and the one for each measurement."""
    program.hoisted += map(program.before_loop, leading)
    results = [program.in_loop(output) for output in outputs]
    return [
        _Function(names[0], ("state",), "hoisted", program.per_step, program.hoisted),
        _Function(names[1], ("hoisted", "row"), "out", program.per_measurement, results, is_fast),
    ]


def _straight(name: str, inputs: Sequence[Symbol], outputs: list[Expr], *, is_fast: bool = False) -> _Function:
    program = Program(inputs)
    results = [program.before_loop(output) for output in outputs]
    return _Function(name, ("state",), "out", program.per_step, results, is_fast)
