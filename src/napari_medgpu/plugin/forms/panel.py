"""The panel of any operator. A subclass adds only what is its own: special fields, previews and pages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import QTimer

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.markers import Rare
from napari_medgpu.core.operator import declaration_of
from napari_medgpu.core.options import REQUIRED
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.files import checked_path
from napari_medgpu.io.results.folder import write_result
from napari_medgpu.io.results.view import View
from napari_medgpu.plugin.forms.export import export
from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.forms.generated import fields_for
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.rehearsal import Plan, Rehearsal, rehearsed
from napari_medgpu.plugin.forms.rows import form, show_row
from napari_medgpu.plugin.forms.runner import Runner
from napari_medgpu.plugin.forms.script import Code, script
from napari_medgpu.plugin.layers import saved as saved_results
from napari_medgpu.plugin.layers import views
from napari_medgpu.plugin.layers.edited_result import with_layer_edits
from napari_medgpu.plugin.layers.figure_options import Subject, result_in_view
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.to_layers import layer_beneath, show_over
from napari_medgpu.plugin.widgets.controls import button, button_row, column, scrolling, unfolder
from napari_medgpu.plugin.widgets.figure_dialog import FigureDialog, open_figure
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.three_planes import are_planes_shown, show_planes

_PATIENCE = 0.2  # seconds for which the window may wait

Start: TypeAlias = Callable[[Callable[[ProgressCallback], Any], str, Sequence[Layer], Callable[[Any], None]], None]
"""`Panel._start`, for a page that has work of its own."""


class Panel(Runner):
    """Inputs, Run and Cancel, progress, the outcome, and the buttons that save, draw and export it.

    Parameters
    ----------
    operator
        A function that was declared with `@operator`.
    top
        What comes first in the form: options by name, fields of the panel's own, and bare widgets. The other options
        follow in the order of the signature, with the rare ones folded away.
    own
        Further fields of the panel's own, which stay in their options' places.
    """

    def __init__(
        self,
        viewer: ViewerModel,
        operator: Callable[..., Any],
        *,
        top: Sequence[str | Field | QtWidgets.QWidget] = (),
        own: Sequence[Field] = (),
        about: str = "",
    ) -> None:
        super().__init__()
        self.viewer = unwrapped(viewer)
        self.declaration = declaration_of(operator)
        self.fields = fields_for(
            self.declaration, [*own, *(item for item in top if isinstance(item, Field))], self.viewer
        )
        first = [self.fields[item] if isinstance(item, str) else item for item in top]
        rest = [field for field in self.fields.values() if field.has_row and field not in first]
        self._scan = next(field for field in (*first, *rest) if isinstance(field, Scan))
        usual = [field for field in rest if Rare not in field.option and field is not self._scan]
        rare = [field for field in rest if Rare in field.option]
        self._lay_out(about, [self._scan, *(item for item in first if item is not self._scan), *usual], rare)
        self._follow_fields(self.fields.values())

        self._rehearsal = Rehearsal(self, self._plan)
        self._copying = Latest(self)
        self._copying.answered.connect(self._to_clipboard)
        self._copying.failed.connect(self.report.fail)
        self._reopening = QTimer(self)
        self._reopening.setSingleShot(True)
        self._reopening.timeout.connect(self._take_saved)
        self.finished.connect(self.expect_saved)
        saved_results.listen(self)
        self.expect_saved()
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._follow_layers)
        self._follow_layers()
        self._show_state()

    def _settle(self) -> None:
        self._rehearsal.start()

    def _leave(self) -> None:
        super()._leave()
        saved_results.stop_listening(self)
        if hasattr(self, "_rehearsal"):
            self._rehearsal.stop()

    def _plan(self) -> Plan:
        chosen = self._chosen()
        idle = self.declaration.idle(chosen)
        return Plan.of(self.declaration, {name: value for name, value in chosen.items() if name not in idle})

    def _chosen(self) -> dict[str, Any]:
        return {name: field.chosen() for name, field in self.fields.items() if field.has_row}

    def _follow_fields(self, fields: Iterable[Field]) -> None:
        for field in fields:
            if field.has_row:
                field.widget.changed.connect(self._show_rows)

    def _show_rows(self) -> None:
        idle = self._idle()
        for name, field in self.fields.items():
            show_row(field, name not in idle)

    def choose(self, **values: Any) -> None:
        """Fill in inputs, by the names of the operator's parameters."""
        for name, value in values.items():
            self.fields[name].set(value)

    def run(self) -> None:
        if self.busy:
            return
        self.result = None
        with self._errors_in_place():
            layers = self._scan.layers()
            layer = next(iter(layers), None)
            arguments = self._arguments(layer)
            placement = None if layer is None else locate(layer)[1]
            given = [item for value in arguments.values() for item in (value if isinstance(value, list) else [value])]
            notes = [note for item in given if isinstance(item, Volume) for note in item.notes]
            plan = self._plan()

            def show(result: Result) -> None:
                rehearsed.add(plan)
                place = placement or self._place_of(result)
                with self._adding_layers():
                    figures = self._present(result, place, layer)
                    views.reveal(result, place, self.viewer)
                self.result = result
                status = f"Done in {result.seconds:.2f} s on {result.device}."
                self.report.tell(status, figures, list(dict.fromkeys([*notes, *result.warnings])))

            self._start(self._work(arguments, layer), "Running", layers, show)
        if not self.busy:
            self._end()

    def expect_saved(self) -> None:
        """A saved result may be waiting. It is taken once napari has added its layers and any run has ended."""
        self._reopening.start(0)

    def make_figure(self) -> FigureDialog | None:
        """Open the dialog that draws the result as it is seen now."""
        if self.result is not None:
            with self._errors_in_place():
                return open_figure(self._figure(self.result), self)
        return None

    def script(self) -> str:
        """Python that does what Run would do now."""
        return self._script_writer()()

    def export_settings(self, path: Path) -> None:
        """Write what Run would do now, as a settings file of `medgpu batch`."""
        with self._errors_in_place():
            left_out = {*self._idle(), self._scan.name, "device"}
            options = [field for name, field in self.fields.items() if name not in left_out]
            files = export(self.declaration, self._scan, options, path)
            self._aside(f"Saved {path.name}, the settings for medgpu batch.", files)

    def _idle(self) -> set[str]:
        """The inputs that have no effect with the present choices. Runs and scripts leave them out."""
        return self.declaration.idle(self._chosen())

    def _arguments(self, layer: Layer | None) -> dict[str, Any]:
        idle = self._idle()
        return {name: field.value(layer) for name, field in self.fields.items() if name not in idle}

    def _codes(self, layer: Layer | None) -> dict[str, Code]:
        idle = self._idle()
        return {name: field.code(layer) for name, field in self.fields.items() if name not in idle}

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        """What a run does in the background."""
        operator = self.declaration
        if "progress" not in operator.options:
            return lambda progress: operator.result(**arguments)
        return lambda progress: operator.result(**arguments, progress=progress)

    def _script_writer(self) -> Callable[[], str]:
        arguments = self._codes(next(iter(self._scan.layers()), None))
        operator = self.declaration
        required = [own for own in operator.signature.parameters.values() if own.default is REQUIRED]
        positional = sum(own.kind is not own.KEYWORD_ONLY for own in required)
        destination = f"{operator.image}.nii.gz" if operator.is_filter else operator.method or "result"
        return partial(script, operator.name, arguments, positional=positional, destination=destination)

    def save_result(self, folder: Path) -> None:
        """Write the last result's maps, tables and settings, with what was painted on its layers and the view."""
        if self.result is None or self.busy:
            return
        self.error = None
        with self._errors_in_place():
            result = with_layer_edits(self.result, self.viewer.layers)
            message = " ".join([f"Saved in {folder}.", *result.warnings[len(self.result.warnings) :]])
            write = partial(write_result, result, checked_path(folder), view=self._view(self.result))
            self._start(lambda _: write(), "Saving", None, lambda _: self._aside(message))

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        """Show a new result, and return the figures to list under the buttons."""
        show_over(result, self.viewer, placement, layer)
        return result.summary

    def _reopen(self, saved: saved_results.Saved) -> Mapping[str, Any]:
        """As `_present`, for a saved result whose layers are open already. Its inputs are not."""
        return saved.result.summary

    def _view(self, result: Result) -> View:
        """What is saved with the result, so that it opens as it is now."""
        return replace(views.view_of(result, self.viewer), three_planes=are_planes_shown(self.viewer))

    def _figure(self, result: Result) -> Subject:
        return result_in_view(result, self.viewer)

    def _place_of(self, result: Result) -> Placement:
        volume = next(iter(result.values())) if result.maps else Volume(np.zeros((1, 1, 1)))
        return layer_beneath(volume, result.source, self.viewer)[0]

    def _take_saved(self) -> None:
        if self.busy or (saved := saved_results.take(self.viewer, self.declaration.name)) is None:
            return
        self.result = None
        self._show_state()
        with self._errors_in_place():
            try:
                figures = self._reopen(saved)
            except (KeyError, TypeError) as error:
                raise MedGPUError(f"The tables in {saved.folder} do not fit its maps. Save it again.") from error
            self.result = saved.result
            self.report.tell(f"Opened {saved.folder.name}, of {saved.result.source}.", figures, saved.result.warnings)
            if saved.view.three_planes:
                show_planes(self.viewer, self)
        self._show_state()
        if (dock := self.parentWidget()) is not None:
            dock.raise_()

    def _switch_planes(self) -> None:
        show_planes(self.viewer, self, wanted=not are_planes_shown(self.viewer))

    def _lay_out(self, about: str, usual: Sequence[Field | QtWidgets.QWidget], rare: Sequence[Field]) -> None:
        self.run_button = button("Run", "Run in the background. Running again updates the layers.", self.run)
        self.cancel_button = button("Cancel", "Stop the run.", self.cancel)
        self.script_button = button("Copy as script", "Copy Python that runs these settings.", self._copy_script)
        self.export_button = button(
            "Export settings…", "Save these settings, for `medgpu batch` to run on a cohort.", self._ask_for_settings
        )
        self.save_button = button("Save result…", "Save the maps, tables and settings.", self._ask_and_save)
        self.figure_button = button("Figure…", "Draw what is in view, for a paper.", self.make_figure)
        self.planes_button = button("3 planes", "Show or hide the other planes and the crosshair.", self._switch_planes)

        if not self.declaration.in_batch:
            self.export_button.hide()
        introduction = QtWidgets.QLabel(about)
        folded = form(rare)
        introduction.setWordWrap(True)
        self.more_button = unfolder(folded)
        self._inputs = column(*([introduction] if about else []), form(usual), self.more_button, folded)

        # Only the page scrolls, so Run, the progress and an error are always in sight.
        page = QtWidgets.QWidget()
        self._page = QtWidgets.QVBoxLayout(page)
        self._page.setContentsMargins(0, 0, 0, 0)
        self._page.addWidget(self._inputs)
        self._page.addStretch()
        self.page_area = scrolling(page)
        content = QtWidgets.QWidget()
        self._column = QtWidgets.QVBoxLayout(content)
        self._column.addWidget(self.page_area, stretch=1)
        for widget in (self.report, self._note, self.bar):  # above the buttons, which then never move
            self._column.addWidget(widget)
        self._column.addWidget(button_row(self.run_button, self.cancel_button, self.save_button, self.figure_button))
        self._column.addWidget(button_row(self.planes_button, self.script_button, self.export_button))
        self._note.hide()
        self.setWidget(content)

    def _follow_layers(self) -> None:
        for field in self.fields.values():
            field.refresh()
        self._show_rows()
        needs = (self._task and self._task.needs) or ()
        if closed := [layer for layer in needs if layer not in self.viewer.layers]:
            self._abandon(f"Cancelled, because {closed[0].name} was closed.")

    def _show_state(self) -> None:
        super()._show_state()
        self.run_button.setEnabled(not self.busy)
        self.cancel_button.setEnabled(self._task is not None and self._task.needs is not None)  # saving cannot stop
        for needs_result in (self.save_button, self.figure_button):
            needs_result.setEnabled(self.result is not None and not self.busy)

    def _copy_script(self) -> None:
        with self._errors_in_place():
            work = self._script_writer()
            self._aside("Comparing the layers with their files…")
            self._copying.ask(work, patience=_PATIENCE)

    def _to_clipboard(self, text: str) -> None:
        if (clipboard := QtWidgets.QApplication.clipboard()) is not None:
            clipboard.setText(text)
            self._aside("The script is on the clipboard.")

    def _ask_and_save(self) -> None:
        if folder := QtWidgets.QFileDialog.getSaveFileName(self, "Save the result as a new folder", "result")[0]:
            self.save_result(Path(folder))

    def _ask_for_settings(self) -> None:
        name = f"{self.declaration.name.replace('.', '-')}.json"
        if path := QtWidgets.QFileDialog.getSaveFileName(self, "Export the settings", name, "Settings (*.json)")[0]:
            self.export_settings(Path(path))
