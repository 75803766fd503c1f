"""A command's help, laid out as a manual page. Typer's boxes leave its text a quarter of an 80-column terminal."""

from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand

from napari_medgpu.cli.running import COMPUTING

_FIRST_COLUMN = 24
_STAND_INS = {Path: "FILE", int: "N", float: "X", str: "TEXT"}


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        needed = [item for item in self.params if item.required or _is_argument(item)]
        return [*(self._written(item, sorted(item.opts, key=len)[:1]) for item in needed), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for item in self.params:
            if not getattr(item, "hidden", False):
                title = "Arguments" if _is_argument(item) else getattr(item, "rich_help_panel", None) or "Options"
                names = [*sorted(item.opts, key=len), *item.secondary_opts]
                sections.setdefault(title, []).append((self._written(item, names), _explained(item)))
        for title in sorted(sections, key=COMPUTING.__eq__):
            if sections[title]:
                with formatter.section(title):
                    formatter.write_dl(sections[title], col_max=_FIRST_COLUMN)

    def _written(self, item: Any, names: list[str]) -> str:
        if _is_argument(item):
            return str(item.metavar)
        if item.is_flag:
            return ", ".join(names)
        return f"{', '.join(names)} {item.metavar or _stand_in(get_type_hints(self.callback)[item.name])}"


def _is_argument(item: Any) -> bool:
    return bool(item.param_type_name == "argument")


def _stand_in(kind: Any) -> str:
    return _stand_in(inner[0]) if (inner := get_args(kind)) else _STAND_INS[kind]


def _explained(item: Any) -> str:
    has_default = item.default is not None and not getattr(item, "is_flag", False)
    return f"{item.help} By default {item.default}." if has_default else str(item.help)
