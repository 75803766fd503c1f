"""The maps of a generated model: what they are called, and how they come from states or samples."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.dmri.generation.model_code import ModelCode
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.nonlinear import posterior
from napari_medgpu.dmri.solvers import criteria
from napari_medgpu.dmri.solvers.estimator import Quantity


def quantities(
    layout: Layout, fixed: Collection[str], samples: int, keep: Collection[str], measurements: int, *, has_sigma: bool
) -> list[Quantity]:
    """`samples` is 0 without a sampler."""
    s0, *parameters = (
        Quantity(
            item.name, "fraction" if item.lower >= 0 and item.upper == 1 else "scalar", item.description, item.unit
        )
        for item in layout.parameters
        if not item.is_constant
    )
    scalars = [
        *parameters,
        *(Quantity(item.name, item.kind, item.description, item.unit) for item in layout.derived),
        s0,
    ]
    axes = [Quantity.axis(axis.name, axis.description, axis.weight) for axis in layout.axes]
    more = [Quantity("sigma", "scalar", "The noise's standard deviation, in the scan's units")] * (
        samples > 0 or has_sigma
    )
    if samples and "samples" in keep and has_sigma:
        more.append(Quantity("sigma_samples", "scalar", "Posterior samples of sigma", frames=samples))
    if samples:
        for item in (item for item in (*scalars, *axes) if item.name not in fixed):
            name = item.name
            about = f"Posterior samples of {item.name}"
            if item.holds_axes:
                text = f"The uncertainty of {name}: its samples' mean squared sine about it, from 0 to 2/3"
                more.append(Quantity(f"{name}_dispersion", "fraction", text))
                about += ", as x, y and z of each in turn"
            else:
                more.append(Quantity(f"{name}_sd", "scalar", f"The posterior standard deviation of {name}", item.unit))
                more.append(Quantity(f"{name}_ess", "scalar", f"The effective number of samples of {name}"))
            if "samples" in keep:
                kept = Quantity(f"{name}_samples", "scalar", about, item.unit, item.frames * samples, item.holds_axes)
                more.append(kept)
        for item in (item for item in parameters if item.name not in fixed):
            for solution in layout.solutions:
                description = f"{item.description} (posterior mean within the solution {solution})"
                more.append(replace(item, name=f"{item.name}_{solution}", description=description))
        scalars = [replace(item, description=f"{item.description} (posterior mean)") for item in scalars]
    if "predicted" in keep:
        more.append(criteria.predicted(measurements))
    return [*scalars, *criteria.QUANTITIES, *axes, *more]


def values_of(code: ModelCode, states: Array, peak: Array) -> dict[str, Array]:
    """Parameters, derived maps and axes, in the user's units, from (..., rows, voxels)."""
    layout = code.layout
    xp = array_module(states)
    numbers = [states[..., row, :] * (item.size if row else peak) for row, item in enumerate(layout.parameters)]
    values = {
        item.name: number for item, number in zip(layout.parameters, numbers, strict=True) if not item.is_constant
    }
    for item, value in zip(layout.derived, code.on_arrays.derive(xp, numbers), strict=True):
        values[item.name] = (xp.clip(value, 0, 1) if item.kind == "fraction" else value).astype(np.float32, copy=False)
    return values | {name: states[..., layout.rows(name), :] for name in layout.axis_names}


def summaries_of(code: ModelCode, samples: Array, peak: Array) -> dict[str, Array]:
    maps = {"sigma": posterior.mean(samples[:, -1]) * peak, "sigma_samples": samples[:, -1] * peak}
    for name, values in values_of(code, samples, peak).items():
        maps[f"{name}_samples"] = values
        if name in code.layout.axis_names:
            maps[name], maps[f"{name}_dispersion"] = posterior.mean_axis(values)
        else:
            maps[name] = posterior.mean(values)
            maps[f"{name}_sd"], maps[f"{name}_ess"] = posterior.spread(values)
    if solutions := code.layout.solutions:
        is_first = maps[f"p_{solutions[0]}_samples"]
        for solution, weights in zip(solutions, (is_first, 1 - is_first), strict=True):
            share = array_module(samples).maximum(posterior.mean(weights), 1e-30)
            for name in code.layout.unknown_names[1:]:
                maps[f"{name}_{solution}"] = posterior.mean(weights * maps[f"{name}_samples"]) / share
    return maps
