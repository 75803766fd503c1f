"""What scripts may rely on. Add to `public_surface.txt` by running this file; never change or remove an entry."""

import inspect
import textwrap
from pathlib import Path

import typer.main
from support.commands import app

import napari_medgpu as mg

RECORD = Path(__file__).with_name("public_surface.txt")
ITS_OWN_BUSINESS = {mg.Result, mg.MedGPUError, mg.MedGPUWarning}  # users do not make these
VOLUME_OPTIONS = {"data", "affine", "tr", "slice_times", "start_time", "gradients", "name"}


def arguments(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    kept = [p for p in parameters if function is not mg.Volume or p.name in VOLUME_OPTIONS]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in kept]))


def callables(module, prefix):
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from callables(thing, f"{prefix}{name}.")
        elif thing in ITS_OWN_BUSINESS:
            yield f"{prefix}{name}"
        else:
            yield f"{prefix}{name}{arguments(thing)}"
            if inspect.isclass(thing) and thing is not mg.Volume:
                for method, function in inspect.getmembers(thing, inspect.isfunction):
                    if not method.startswith("_"):
                        yield f"{prefix}{name}.{method}{arguments(function)}"


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"medgpu {name} " + " ".join("/".join([*p.opts, *p.secondary_opts]) for p in command.params)


def surface():
    wrap = textwrap.TextWrapper(120, subsequent_indent="    ", break_on_hyphens=False)
    return "".join(wrap.fill(entry) + "\n" for entry in (*callables(mg, "mg."), *commands()))


def test_the_public_names_arguments_defaults_and_flags_are_those_on_record():
    assert surface() == RECORD.read_text(encoding="utf-8")


if __name__ == "__main__":
    RECORD.write_text(surface(), encoding="utf-8")
