#!/usr/bin/env python
"""Write the generated parts of the manual: each page's tables of options, and docs/reference.md.

Run it with the project's Python after changing a public signature or docstring. A page asks for a table with the lines
``<!-- options dmri.fit -->`` and ``<!-- end -->``.
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import numpydoc

import napari_medgpu as mg
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Argument, Needs, NoFlag, Not, When
from napari_medgpu.core.operator import Operator, operator_named
from napari_medgpu.core.options import REQUIRED, Option

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = DOCS / "reference.md"
OPTIONS = re.compile(r"(?ms)^<!-- options (\S+) -->\n.*?^<!-- end -->$")
RETURNS = re.compile(r"(?ms)^Returns\n-+\n(.*?)(?:\n\n|\Z)")
VOLUME_FIELDS = ("data", "affine", "tr", "slice_times", "start_time", "gradients", "name")
"""A volume's other fields, and its methods, serve the package alone."""
SIGNATURE_WIDTH = 110

INTRODUCTION = """# API reference

<!-- Written by scripts/manual.py from the signatures and docstrings. Edit those, and run it again. -->

These are the public names after `import napari_medgpu as mg`. [Scripts and commands](scripting.md) describes the
inputs, results and errors that they share."""


def generated_pages() -> dict[Path, str]:
    """What each page that has generated parts should hold."""
    pages = {}
    page_of_operator: dict[str, Path] = {}
    for page in sorted(DOCS.rglob("*.md")):
        text = page.read_text(encoding="utf-8")
        if names := OPTIONS.findall(text):
            pages[page] = with_tables(text, heading="##" if len(names) == 1 else "###")
            page_of_operator |= dict.fromkeys(names, page)
    return pages | {REFERENCE: reference(page_of_operator)}


def with_tables(text: str, heading: str) -> str:
    return OPTIONS.sub(lambda found: options_block(found[1], heading), text)


def options_block(name: str, heading: str) -> str:
    operator = operator_named(name)
    options = [operator.input, *operator.settings.values()]
    rows = [["Option", "Flag", "Takes", "Default", "Meaning"]]
    for option in options:
        cells = [flags_of(option, operator), what_it_takes(option), default_of(option), meaning_of(option, operator)]
        rows.append([f"`{option.name}`", *cells])
    if not operator.command:
        rows = [[row[0], *row[2:]] for row in rows]
    return f"<!-- options {name} -->\n{heading} Options of `{name}`\n\n{table(rows)}\n<!-- end -->"


def flags_of(option: Option, operator: Operator) -> str:
    if option is operator.input or Argument in option:
        return "argument"
    if NoFlag in option:
        return ""
    return ", ".join(f"`{name}`" for flag in option.flags for name in flag.name.split("/"))


def what_it_takes(option: Option) -> str:
    described = option.kind.described()
    return f"{described}, in {option.unit}" if option.unit else described


def default_of(option: Option) -> str:
    if option.default is REQUIRED:
        return "required"
    if isinstance(option.kind, kinds.Switch) and option.default is not None:
        return str(option.default).lower()
    if isinstance(option.default, tuple):
        return ", ".join(f"{part:g}" if isinstance(part, float) else str(part) for part in option.default)
    return option.default_in_words


def meaning_of(option: Option, operator: Operator) -> str:
    sentences = [option.help]
    for condition in (marker for marker in option.markers if isinstance(marker, When)):
        clauses = " and ".join(clause(operator.options[name], wanted) for name, wanted in condition.wanted.items())
        opening = "Allowed" if isinstance(condition, Needs) else "Has an effect"
        sentences.append(f"{opening} only if {clauses}.")
    return " ".join(sentences)


def clause(option: Option, wanted: Any) -> str:
    is_negated = isinstance(wanted, Not)
    values = wanted.values if is_negated else wanted if isinstance(wanted, tuple) else (wanted,)
    if values == (None,):
        return f"`{option.name}` is {'given' if is_negated else 'not given'}"
    if isinstance(option.kind, kinds.Several):
        verb = "does not include" if is_negated else "includes"
    else:
        verb = "is not" if is_negated else "is"
    *others, last = (f"`{value}`" for value in values)
    return f"`{option.name}` {verb} {', '.join(others)}{' or ' if others else ''}{last}"


def table(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(escaped(cell).replace("|", r"\|") for cell in row) + " |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines)


def escaped(text: str) -> str:
    """Put a docstring's text on one line, and keep Markdown from reading its asterisks as emphasis."""
    parts = " ".join(text.split()).replace("``", "`").split("`")
    parts[::2] = [part.replace("*", r"\*") for part in parts[::2]]
    return "`".join(parts)


def public_names() -> dict[str, Any]:
    """Everything in `mg.__all__` and in its packages' `__all__`, by what follows ``mg.``."""
    members = {name: getattr(mg, name) for name in mg.__all__}
    names = {name: member for name, member in members.items() if not inspect.ismodule(member)}
    for package, module in members.items():
        if inspect.ismodule(module):
            names |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    return names


def reference(page_of_operator: dict[str, Path]) -> str:
    paragraphs = [INTRODUCTION]
    for name, member in public_names().items():
        paragraphs.append(f"## `mg.{name}`")
        paragraphs += entry(f"mg.{name}", member, with_parameters=name not in page_of_operator)
        if name in page_of_operator:
            page = page_of_operator[name].relative_to(DOCS).as_posix()
            paragraphs.append(f"See [its options]({page}#options-of-{name.replace('.', '')}).")
        if inspect.isclass(member) and member is not mg.Volume:
            paragraphs += members_of(member)
    return "\n\n".join(paragraphs) + "\n"


def entry(name: str, member: Any, *, with_parameters: bool = True) -> Iterator[str]:
    """The paragraphs on one function or class. An operator's description is left to its own page."""
    text = inspect.getdoc(member) or ""
    docstring = numpydoc.parse(text)
    if not (inspect.isclass(member) and issubclass(member, BaseException)):
        yield f"```py\n{signature(name, member)}\n```"
    if docstring.short_description:
        yield text.partition("\n\n")[0].replace("``", "`")
    if with_parameters:
        if docstring.long_description and docstring.blank_after_short_description:
            yield docstring.long_description.replace("``", "`")
        parameters = [own for own in docstring.params if own.description]
        arguments = [own for own in parameters if own.args[0] == "param"]
        names = {own.arg_name for own in arguments}
        attributes = [own for own in parameters if own.arg_name not in names]
        for heading, listed in (("Argument", arguments), ("Attribute", attributes)):
            if listed:
                yield table([[heading, "Meaning"], *([f"`{own.arg_name}`", own.description or ""] for own in listed)])
    if returns := RETURNS.search(text):
        named = re.sub(r"\A(\S.*)\n(?= )", r"\1.", returns[1])  # a type stands above its indented description
        yield f"**Returns:** {escaped(named)}"


def members_of(owner: type) -> Iterator[str]:
    """The public methods and properties that have a docstring."""
    for name, member in vars(owner).items():
        if name.startswith("_") or not (inspect.isfunction(member) or isinstance(member, property)):
            continue
        if not member.__doc__:
            continue
        yield f"### `{owner.__name__}.{name}`"
        if isinstance(member, property):
            yield escaped(member.__doc__)
        else:
            yield from entry(name, member)


def signature(name: str, member: Any) -> str:
    """Without annotations, whose spelling changes with Python's version."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self" and (member is not mg.Volume or parameter.name in VOLUME_FIELDS)
    ]
    lines = [f"{name}("]
    for word in re.split(r"(?<=, )", str(inspect.Signature(parameters))[1:]):
        if len(lines[-1] + word) > SIGNATURE_WIDTH:
            lines.append("    ")
        lines[-1] += word
    return "\n".join(line.rstrip() for line in lines).replace("'", '"')


def main() -> None:
    for page, text in generated_pages().items():
        if not page.exists() or page.read_text(encoding="utf-8") != text:
            page.write_text(text, encoding="utf-8")
            print(f"Wrote {page.relative_to(DOCS.parent)}")


if __name__ == "__main__":
    main()
