"""BIDS: what a scan's name says, and the names of what is derived from it."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from napari_medgpu.io import stem
from napari_medgpu.io.metadata.known_elsewhere import ENTITY, entities_of

_DATATYPES = ("anat", "dwi", "fmap", "func", "perf", "pet")
_PLAIN_SUFFIXES = {"dwi": "dwi", "bold": "func"}  # each is the one kind of scan in its folder


def base_of(scan: Path) -> str:
    """The name without its suffix and its desc-: what a scan shares with its mask."""
    parts = stem(scan).split("_")
    if len(parts) > 1 and not ENTITY.fullmatch(parts[-1]):
        parts.pop()
    return "_".join(part for part in parts if not part.startswith("desc-"))


def label(text: str) -> str:
    """Text as BIDS allows it in a name: `p_fwe` becomes `pFwe`."""
    first, *others = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text)) or [""]
    return first + "".join(word[0].upper() + word[1:] for word in others)


@dataclass(frozen=True)
class Name:
    """Where the outputs of a scan go, and how their names begin."""

    entities: dict[str, str]
    suffix: str
    datatype: str

    @classmethod
    def of(cls, scan: Path, subject: str) -> "Name":
        """`subject` is the label of a scan that has none of its own."""
        entities = entities_of(scan)
        if "sub" not in entities:
            return cls({"sub": subject}, "", "")
        suffix = label("_".join(part for part in stem(scan).split("_") if not ENTITY.fullmatch(part)))
        datatype = scan.parent.name if scan.parent.name in _DATATYPES else _PLAIN_SUFFIXES.get(suffix, "")
        return cls({"sub": entities["sub"]} | entities, suffix, datatype)

    @property
    def subject(self) -> str:
        return f"sub-{self.entities['sub']}"

    @property
    def folder(self) -> Path:
        return Path(self.subject, f"ses-{self.entities['ses']}" if "ses" in self.entities else "", self.datatype)

    @property
    def prefix(self) -> str:
        """With the suffix as mod-, where scans that differ in nothing else may share a folder."""
        is_plain = not self.suffix or self.suffix in _PLAIN_SUFFIXES
        return _joined(self.entities | ({} if is_plain else {"mod": self.suffix}))

    def of_maps(self, names: Collection[str]) -> dict[str, str]:
        """For maps and tables, which may be in contrasts' folders. Signs are spelt if only they tell those apart."""
        contrasts = {name.rpartition("/")[0] for name in names}
        are_alike = len({label(contrast).casefold() for contrast in contrasts}) < len(contrasts)

        def of_map(name: str) -> str:
            contrast, _, own = name.rpartition("/")
            contrast = contrast.replace("+", " plus ").replace("-", " minus " if are_alike else " ")
            return f"{self.prefix}_{f'contrast-{label(contrast)}_' * bool(contrast)}{label(own)}"

        return {name: of_map(name) for name in names}

    def of_image(self, description: str) -> str:
        """For a scan that has been filtered."""
        described = self.entities | {"desc": label(f"{self.entities.get('desc', '')} {description}")}
        return f"{_joined(described)}_{self.suffix or 'image'}"


def _joined(entities: dict[str, str]) -> str:
    return "_".join(f"{key}-{value}" for key, value in entities.items())
