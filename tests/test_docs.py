"""The manual: its links lead somewhere, its commands exist, and its generated parts are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer.main
from support.commands import app

import napari_medgpu as mg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = runpy.run_path(str(ROOT / "scripts/manual.py"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if not link.startswith("http")]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_its_heading(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    assert {ROOT / link.partition("#")[0] for link in links(PAGES[0])} >= set(PAGES[1:])
    shown = {(page.parent / link).resolve() for page in PAGES for link in links(page)}
    assert shown >= set((ROOT.resolve() / "docs/images").iterdir())


def test_the_commands_in_the_manual_have_those_flags():
    commands = typer.main.get_command(app).commands
    blocks = [b for page in PAGES for b in re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)]
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines() if line.startswith("medgpu ")]
    assert len(lines) > 15
    for line in lines:
        _, name, *words = shlex.split(line.partition(" | ")[0], comments=True)
        known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def test_the_generated_parts_are_current():
    stale = [page.name for page, text in MANUAL["generated_pages"]().items() if page.read_text("utf-8") != text]
    assert not stale, "Run scripts/manual.py."


def test_each_operator_has_one_table_of_options_and_each_public_name_an_entry():
    names = MANUAL["public_names"]()
    operators = [name for name, member in names.items() if hasattr(member, "declaration")]
    tables = [name for page in PAGES for name in MANUAL["OPTIONS"].findall(page.read_text(encoding="utf-8"))]
    assert sorted(tables) == sorted(operators)
    assert {name.partition(".")[0] for name in names} == set(mg.__all__)
    assert {"mg" + name.replace(".", "").lower() for name in names} <= anchors(ROOT / "docs/reference.md")
