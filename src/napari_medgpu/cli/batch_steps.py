"""The steps of `medgpu batch --run`, which are written as the commands are and read by the commands' own parsers."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from napari_medgpu.batch.operators import FIT, PREPROCESS, SUBJECT
from napari_medgpu.batch.patterns import ALL
from napari_medgpu.batch.settings import Step, checked_step
from napari_medgpu.cli import clustering, denoising, diffusion, preprocessing, subject
from napari_medgpu.cli.group import split_name
from napari_medgpu.cli.inference import kinds_of_inference
from napari_medgpu.cli.running import Mask
from napari_medgpu.errors import MedGPUError, check_choice

Options = dict[str, Any]
Calls = list[tuple[str, Options]]

_STAND_IN = "<scan>"  # for the scan and the output, which the batch gives
_SUPPLIED = ("source", "destination", "bold", "dwi", "images", "output")
_BETWEEN = (",", ";", "|", "+", "&&", "then")


def steps_in(text: str) -> list[Step]:
    """Such as "denoise --strength 0.8, fit noddi"."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""  # a backslash belongs to a path
    try:
        commands = _commands(list(words))
    except ValueError as error:
        raise MedGPUError(f"--run {text!r} cannot be read: {str(error).lower()}.") from None
    calls = [call for name, *arguments in commands for call in _calls(name, arguments)]
    return [checked_step(operator, options, Path.cwd()) for operator, options in calls]


def _commands(words: list[str]) -> list[list[str]]:
    """A mark parts two commands only before a command's name, since `--steps motion,smooth` is one option."""
    commands: list[list[str]] = [[]]
    for word, following in zip(words, [*words[1:], ""], strict=False):
        names = re.split("[,;|+]", word) if not commands[-1] else []
        if len(names) > 1 and all(name in _COMMANDS for name in names):
            commands[-1:] = [[name] for name in names]
        elif following in (*_COMMANDS, "then") and (word in _BETWEEN or word.endswith((",", ";"))):
            commands[-1] += [] if word in _BETWEEN else [word[:-1]]
            commands.append([])
        else:
            commands[-1].append(word)
    return [command for command in commands if command] or [[""]]


def _calls(name: str, arguments: list[str]) -> Calls:
    check_choice("Each step of --run", name, _COMMANDS)
    command, supplied, translate = _COMMANDS[name]
    app = typer.Typer(add_completion=False)
    app.command()(command)
    parser = typer.main.get_command(app)
    try:
        context = parser.make_context(name, [*arguments, *supplied])
    except typer.Exit:  # it has printed its help
        raise
    except Exception as error:
        cause = error.format_message() if hasattr(error, "format_message") else str(error)
        raise MedGPUError(f"--run {name}: {cause.rstrip('.')}. {_how(name)}") from None
    given = {key: _plain(value) for key, value in context.params.items() if _is_typed(context, key)}
    if any(given.pop(key, _STAND_IN) not in (_STAND_IN, [_STAND_IN]) for key in _SUPPLIED) or {"-o", "--output"} & set(
        arguments
    ):
        raise MedGPUError(f"--run {name} is given a scan or an output, which the batch gives. {_how(name)}")
    if misplaced := given.keys() & {"device", "workers", "scheduler"}:
        raise MedGPUError(f"--{min(misplaced)} is the whole batch's. Give it outside --run.")
    return translate(given)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _is_typed(context: Any, option: str) -> bool:
    return bool(context.get_parameter_source(option).name == "COMMANDLINE")


def _how(name: str) -> str:
    return f'Write it as in --run "{"fit tensor" if name == "fit" else name}", with any of that command\'s options.'


def _smooth(fwhm: Annotated[float, typer.Option(metavar="MM")], mask: Mask = None) -> None:
    """Smooth each volume with a Gaussian."""


def _preprocess(options: Options) -> Calls:
    if re.fullmatch(r"[-+]?\d{1,9}", options.get("reference", "")):
        options["reference"] = int(options["reference"])
    return [(PREPROCESS, options)]


def _subject(options: Options) -> Calls:
    wanted = options.pop("clusters", False), options.pop("tfce", False)
    options["inference"] = list(kinds_of_inference(*wanted, options.get("cluster_threshold")))
    for key, needed, is_present in [
        ("basis", "--statistic rcca", options.get("statistic") == "rcca"),
        ("high_pass", "--drift cosine", options.get("drift") == "cosine"),
    ]:
        if key in options and not is_present:
            raise MedGPUError(f"--{key.replace('_', '-')} needs {needed}. Add that, or leave it out.")
    for key in options.keys() & {"events", "contrast"}:
        options[key] = [{name: text} if name else text for name, text in map(split_name, options[key])]
    if "confounds" in options:
        if len(options["confounds"]) > 1:
            raise MedGPUError("A batch tests each run alone, so it takes --confounds once. Give a pattern.")
        options["confounds"] = options["confounds"][0]
    if not options.pop("preprocess", False):
        return [(SUBJECT, options)]
    shared: Options = {key: options[key] for key in ("tr", "mask") if key in options}
    if options.get("mask") != ALL:
        options.pop("mask", None)  # preprocessing hands on what stayed in view of it
    return [(PREPROCESS, shared), (SUBJECT, options)]


def _fit(options: Options) -> Calls:
    def value(text: str) -> Any:
        parts = diffusion.parts_of(text)
        return text if not all(isinstance(part, float) for part in parts) else parts if "," in text else parts[0]

    def ends(text: str) -> Any:
        return [None if part == "" else part for part in diffusion.parts_of(text)]

    if pair := [options.pop(key) for key in ("bvals", "bvecs") if key in options]:
        if len(pair) == 1 or "gradients" in options:
            raise MedGPUError("Give both --bvals and --bvecs, or else --gradients.")
        options["gradients"] = pair
    for flag, key, read in [
        ("constant", "constants", value),
        ("fix", "fixed", value),
        ("start", "start", value),
        ("bound", "bounds", ends),
        ("prior", "priors", diffusion.parts_of),
    ]:
        if flag in options:
            options[key] = diffusion.by_name(f"--{flag}", options.pop(flag), read)
    if "search" in options:
        options["search"] = [part for part in diffusion.parts_of(options["search"]) if part != "none"]
    if options.pop("mcmc", False):
        options["sampler"] = "mcmc"
    return [(FIT, options)]


def _cluster(options: Options) -> Calls:
    check_choice("--method", method := options.pop("method", "kmeans"), clustering.METHODS)
    if "k" in options:
        options["k"] = clustering.cluster_counts(options["k"], method)
    if "mask_above" in options:
        if "mask" not in options:
            raise MedGPUError("--mask-above needs an image to compare with. Add --mask beside it.")
        options["mask"] = {"image": options["mask"], "above": options.pop("mask_above")}
    if "centres" in options:
        options["fitted"], method = options.pop("centres"), "predict" if method == "kmeans" else method
    return [(f"cluster.{method}", options)]


_SCAN_AND_FOLDER = [_STAND_IN, "-o", _STAND_IN]
_COMMANDS: dict[str, tuple[Callable[..., None], list[str], Callable[[Options], Calls]]] = {
    "denoise": (denoising.denoise, [_STAND_IN] * 2, lambda options: [("denoise.adaptive", options)]),
    "smooth": (_smooth, [], lambda options: [("filters.smooth", options)]),
    "preprocess": (preprocessing.preprocess, _SCAN_AND_FOLDER, _preprocess),
    "subject": (subject.subject, _SCAN_AND_FOLDER, _subject),
    "fit": (diffusion.fit, _SCAN_AND_FOLDER, _fit),
    "cluster": (clustering.cluster, _SCAN_AND_FOLDER, _cluster),
}
