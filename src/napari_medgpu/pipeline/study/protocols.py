"""Which diffusion scans go into one test. A map such as MD depends on the b-values that it was measured with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from napari_medgpu.pipeline.study.stages.diffusion import DiffusionFit
from napari_medgpu.pipeline.summary import Outcome

_ALIKE = 1.15  # the ratio of two highest b-values that still count as one


@dataclass(frozen=True)
class Protocol:
    fits: Sequence[DiffusionFit]
    label: str = ""
    title: str = ""
    """This and the label tell it from the others, if there are any."""
    warning: str = ""


def protocols_of(fits: Sequence[DiffusionFit], outcomes: Mapping[str, Outcome]) -> list[Protocol]:
    """One for each highest b-value if some visit has scans of several, since those must not be averaged.

    Otherwise all scans are tested together. A scan whose preprocessing failed is named in each.
    """
    rows = {fit: outcomes[fit.preprocessing.key].row for fit in fits}
    highest = {fit: row["highest_b"] for fit, row in rows.items() if "highest_b" in row}
    shells: list[int] = []
    for b in sorted(highest.values()):
        if not shells or b > _ALIKE * shells[-1]:
            shells.append(b)
    shell_of = {fit: max(shell for shell in shells if shell <= b) for fit, b in highest.items()}
    visits = [(fit.name.entities["sub"], fit.name.entities.get("ses")) for fit in shell_of]
    if len(set(zip(visits, shell_of.values(), strict=True))) > len(set(visits)):
        return [
            Protocol([fit for fit in fits if shell_of.get(fit, b) == b], f"b-{b}", f" up to b = {b}") for b in shells
        ]
    if len(shells) < 2:
        return [Protocol(fits)]
    warning = (
        f"The diffusion scans differ in their highest b-value ({', '.join(map(str, shells))}), on which their maps "
        "depend. Add the protocol to participants.tsv and to the formula."
    )
    return [Protocol(fits, warning=warning)]
