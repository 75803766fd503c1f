"""What a study returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline.bids import Name
from napari_medgpu.pipeline.study.folder import REPORT, Line
from napari_medgpu.pipeline.study.group import NOT_CHOSEN, Analysis
from napari_medgpu.pipeline.study.plan import Plan
from napari_medgpu.pipeline.summary import Outcome

if TYPE_CHECKING:
    from pandas import DataFrame

LEFT_OUT = "left out"


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A study's results, which are in its output folder too.

    Attributes
    ----------
    group : Result
        The group's test, if there is just one.
    groups : mapping
        Each test's `Result`, by a title such as ``"localiser: faces - houses"``.
    summary : pandas.DataFrame
        As summary.tsv: a row for each stage of each subject, and for its part in each group test.
    failures : list of str
        Each stage and group test that failed, with the cause.
    left_out : list of str
        Each run that no model took and each subject that a group test did not, with the cause.
    warnings : list of str
        About the whole study. Each stage's own are in the summary.
    report : Path
    description : str
        For a dry run: what was found, and what would be done.
    """

    plan: Plan
    outcomes: Mapping[str, Outcome]
    analyses: Sequence[Analysis] = ()
    notes: Sequence[str] = ()
    description: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        counts = f"{len(self.groups)} group tests, {len(self.failures)} failures"
        return self.description or f"<Study of {len(self.plan.stages)} subjects: {counts}; report in {self.report}>"

    @property
    def report(self) -> Path:
        return self.plan.output / REPORT

    @property
    def groups(self) -> dict[str, Result]:
        return {analysis.title: analysis.result for analysis in self.analyses if analysis.result is not None}

    @property
    def group(self) -> Result:
        if len(groups := self.groups) == 1:
            return next(iter(groups.values()))
        if groups:
            raise MedGPUError(f"The study has {len(groups)} group tests. Take one of its groups: {', '.join(groups)}.")
        causes = dict.fromkeys(analysis.error or analysis.note for analysis in self.analyses)
        raise MedGPUError(f"The study has no group test. {' '.join(causes)}".strip())

    @property
    def summary(self) -> "DataFrame":
        import pandas

        rows = [{"subject": line.name.subject, "scan": line.name.prefix, **line.row} for line in self.lines()]
        return pandas.DataFrame(rows)

    @property
    def failures(self) -> list[str]:
        failed = (line for line in self.lines() if line.row["status"] == "failed")
        of_stages = [f"{line.name.prefix}, {line.row['stage']}: {line.row['error']}" for line in failed]
        return of_stages + [f"The group test of {own.title}: {own.error}" for own in self.analyses if own.error]

    @property
    def left_out(self) -> list[str]:
        of_models = [
            f"{line.name.subject}: {line.row['left_out']}" for line in self.lines() if line.row.get("left_out")
        ]
        of_groups = [
            f"sub-{subject}, from {analysis.title}: {cause}"
            for analysis in self.analyses
            for subject, cause in analysis.left_out
            if cause != NOT_CHOSEN
        ]
        others = {subject for own in self.analyses for subject, cause in own.left_out if cause == NOT_CHOSEN}
        unchosen = [f"The {len(others):,} of the {len(self.plan.stages):,} subjects that were not chosen."]
        return of_models + of_groups + (unchosen if others else [])

    @property
    def warnings(self) -> list[str]:
        of_tests = [text for result in self.groups.values() for text in result.warnings]
        untested = [f"{analysis.title}: {analysis.note}" for analysis in self.analyses if analysis.note]
        of_scans = [analysis.warning for analysis in self.analyses if analysis.warning]
        return list(dict.fromkeys([*self.notes, *untested, *of_scans, *of_tests]))

    def lines(self) -> list[Line]:
        """The rows of the summary, subject by subject."""
        of_groups: dict[str, list[dict[str, Any]]] = {}
        for subject, row in self._parts_in_groups():
            of_groups.setdefault(subject, []).append(row)
        lines = []
        for subject, stages in self.plan.stages.items():
            name = Name({"sub": subject}, "", "")
            if not stages:
                cause = "It has no scan for this study."
                lines.append(Line(name, "", {"stage": "scans", "status": LEFT_OUT, "error": cause}))
            for stage in stages:
                outcome = self.outcomes[stage.key]
                lines.append(Line(stage.name, stage.file, {"stage": stage.kind, **outcome.row}, outcome.is_reused))
            lines += [Line(name, "", row) for row in of_groups.get(subject, ())]
        return lines

    def _parts_in_groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for analysis in self.analyses:
            stage = f"group test of {analysis.title}"
            for subject in analysis.subjects if analysis.result is not None else ():
                yield subject, {"stage": stage, "status": "ok"}
            for subject, cause in analysis.left_out:
                yield subject, {"stage": stage, "status": LEFT_OUT, "error": cause}
