"""The steps of `medgpu batch --run`, which are written as the commands are and read by the commands' own parsers."""

import re
import shlex
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

import typer

from napari_medgpu.cli.help import Command
from napari_medgpu.cli.operator_command import OUTPUT, SHARING, Entry, OperatorCommand, Typed
from napari_medgpu.core import catalogue
from napari_medgpu.core.markers import Flag
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.pipeline.files import output_in
from napari_medgpu.pipeline.steps import Step, checked_step

_BETWEEN = (",", ";", "|", "+", "&&", "then")
_OF_THE_BATCH = ("--device", *(flag.name for flag in SHARING))


def steps_in(text: str) -> list[Step]:
    """Such as "denoise --strength 0.8, fit noddi"."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = words.escape = ""  # a backslash belongs to a path
    try:
        commands = _commands(list(words), catalogue.commands())
    except ValueError as error:
        raise MedGPUError(f"--run {text!r} cannot be read: {str(error).lower()}.") from None
    return [_step(name, arguments) for name, *arguments in commands]


def _commands(words: list[str], known: Collection[str]) -> list[list[str]]:
    """Split words into commands, at each separator that stands before a command's name or a misspelling of one.

    Other commas belong to options, as in `--steps motion,smooth`.
    """
    commands: list[list[str]] = [[]]
    for word, following in zip(words, [*words[1:], ""], strict=False):
        names = re.split("[,;|+]", word) if not commands[-1] else []
        if len(names) > 1 and all(name in known for name in names):
            commands[-1:] = [[name] for name in names]
        elif (word in _BETWEEN or word.endswith((",", ";"))) and _is_like_a_command(following.rstrip(",;"), known):
            commands[-1] += [] if word in _BETWEEN else [word[:-1]]
            commands.append([])
        else:
            commands[-1].append(word)
    return [command for command in commands if command] or [[""]]


def _is_like_a_command(word: str, known: Collection[str]) -> bool:
    is_name = word[:1].isalpha() and word.replace("-", "").isalpha()
    return word == "then" or (is_name and bool(get_close_matches(word, known, cutoff=0.8)))


def _step(name: str, arguments: list[str]) -> Step:
    if name not in catalogue.commands() or not OperatorCommand(name).operators[0].in_batch:
        steps = [known for known in catalogue.commands() if OperatorCommand(known).operators[0].in_batch]
        check_choice("Each step of --run", name, steps)
    command = OperatorCommand(name)
    typed = _typed(command, arguments)
    given = typed.get("INPUT", [])
    if OUTPUT.name in typed or not all(map(output_in, given)):
        raise MedGPUError(
            f"--run {name} is given a scan or an output, which the batch gives. {_how(command)} "
            "An earlier step's map is written as @NAME."
        )
    if misplaced := [flag for flag in _OF_THE_BATCH if flag in typed]:
        raise MedGPUError(f"{misplaced[0]} is the whole batch's. Give it outside --run.")
    operator, options = command.chosen(typed, 1)
    if given:
        options[operator.input.name] = given if len(given) > 1 else given[0]
    return checked_step(operator.name, options, Path.cwd())


def _typed(command: OperatorCommand, arguments: list[str]) -> Typed:
    entries = [entry for entry in command.entries if entry.flag not in (command.input, command.output)]
    entries += [Entry(Flag("INPUT", help="An earlier step's map, such as @fa.", repeats=True)), Entry(OUTPUT)]
    found: list[Typed] = []
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=Command)(command.function(found.append, entries))
    parser = typer.main.get_command(app)
    try:
        context = parser.make_context(command.name, arguments)
    except typer.Exit:  # it has printed its help
        raise
    except Exception as error:
        cause = error.format_message() if hasattr(error, "format_message") else str(error)
        raise MedGPUError(f"--run {command.name}: {cause.rstrip('.')}. {_how(command)}") from None
    parser.invoke(context)
    return found[0]


def _how(command: OperatorCommand) -> str:
    required = [entry.flag for entry in command.entries if entry.is_required]
    own = [flag for flag in required if flag not in (command.input, command.output)]
    example = " ".join([command.name, *(f"{flag.name} {flag.metavar or ''}".strip() for flag in own)])
    return f'Write it as in --run "{example}", with any of that command\'s options.'
