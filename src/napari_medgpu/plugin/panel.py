"""What every panel shares. A panel only declares its operator and its inputs."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets

from napari_medgpu.batch.operators import OPERATORS
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.io import save
from napari_medgpu.plugin.controls import button, column, form, row, scrolling, unfolder
from napari_medgpu.plugin.edited_result import with_layer_edits
from napari_medgpu.plugin.fields import Choice, Field, Scan
from napari_medgpu.plugin.from_layers import locate, unwrapped
from napari_medgpu.plugin.latest import Latest
from napari_medgpu.plugin.placement import Placement
from napari_medgpu.plugin.runner import Runner
from napari_medgpu.plugin.script import Code, script
from napari_medgpu.plugin.to_layers import layer_beneath, show_over
from napari_medgpu.result import Result
from napari_medgpu.volume import Volume

_PATIENCE = 0.2  # seconds for which the window may wait
_DEVICES = {"GPU if there is one": "auto", "CPU": "cpu", "GPU": "cuda"}

Start: TypeAlias = Callable[[Callable[[ProgressCallback], Any], str, Sequence[Layer], Callable[[Any], None]], None]
"""`Panel._start`, for a page that has work of its own."""


class Panel(Runner):
    """Inputs, Run and Cancel, progress, the outcome, "Save result", "Copy as script" and "Export settings".

    Parameters
    ----------
    operator
        Returns a `Result`. Its signature gives every default.
    public_name
        What scripts call it, after ``mg.``.
    scan, options, rare
        Its inputs. The rare ones and the device are folded away. A bare widget among the options is shown as it is.
    elsewhere
        Inputs that the panel lays out itself.
    saved_as
        What a script would pass to `mg.save`.
    """

    def __init__(
        self,
        viewer: ViewerModel,
        *,
        operator: Callable[..., Result],
        public_name: str,
        about: str,
        scan: Scan,
        options: Sequence[Field | QtWidgets.QWidget],
        rare: Sequence[Field] = (),
        elsewhere: Sequence[Field] = (),
        saved_as: str = "result",
    ) -> None:
        super().__init__()
        self.viewer, self.operator = unwrapped(viewer), operator
        self._public_name, self._saved_as, self._scan = public_name, saved_as, scan

        device = Choice("device", "Device", "Where to compute. `medgpu doctor` says why a GPU is not used.", _DEVICES)
        self._parameters = inspect.signature(operator).parameters
        inputs = (scan, *options, *rare, *elsewhere, device)
        declared = {field.name: field for field in inputs if isinstance(field, Field)}
        self.fields = {name: declared[name] for name in sorted(declared, key=list(self._parameters).index)}
        for name, field in self.fields.items():
            field.build(self._parameters[name].default, self.viewer)
        self._lay_out(about, [scan, *options], [*rare, device])

        self._copying = Latest(self)
        self._copying.answered.connect(self._to_clipboard)
        self._copying.failed.connect(self.report.fail)
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.connect(self._follow_layers)
        self._follow_layers()
        self._show_state()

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

            def show(result: Result) -> None:
                place = placement or layer_beneath(next(iter(result.values())), result.source, self.viewer)[0]
                with self._pausing("Adding the layers…"):
                    figures = self._present(result, place, layer)
                self.result = result
                status = f"Done in {result.seconds:.2f} s on {result.device}."
                self.report.tell(status, figures, list(dict.fromkeys([*notes, *result.warnings])))

            self._start(self._work(arguments, layer), "Running", layers, show)
        if not self.busy:
            self._end()

    def script(self) -> str:
        """Python that does what Run would do now."""
        return self._script_writer()()

    def export_settings(self, path: Path) -> None:
        """Write what Run would do now, as a settings file of `medgpu batch`."""
        from napari_medgpu.plugin.export import export

        with self._errors_in_place():
            left_out = {*self._idle(), self._scan.name, "device"}
            options = [field for name, field in self.fields.items() if name not in left_out]
            files = export(self._public_name, self._scan, options, path)
            self._aside(f"Saved {path.name}, the settings for medgpu batch.", files)

    def _idle(self) -> Collection[str]:
        """The inputs that have no effect with the present choices. Runs and scripts leave them out."""
        return ()

    def _arguments(self, layer: Layer | None) -> dict[str, Any]:
        idle = self._idle()
        return {name: field.value(layer) for name, field in self.fields.items() if name not in idle}

    def _codes(self, layer: Layer | None) -> dict[str, Code]:
        idle = self._idle()
        return {name: field.code(layer) for name, field in self.fields.items() if name not in idle}

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        """What a run does in the background."""
        operator = self.operator
        return lambda progress: operator(**arguments, progress=progress)

    def _script_writer(self) -> Callable[[], str]:
        arguments = self._codes(next(iter(self._scan.layers()), None))
        positional = sum(self._parameters[name].default is inspect.Parameter.empty for name in arguments)
        return partial(script, self._public_name, arguments, positional=positional, destination=self._saved_as)

    def save_result(self, folder: Path) -> None:
        """Write the last result's maps, tables and settings, with what was painted on its layers."""
        if self.result is None or self.busy:
            return
        self.error = None
        with self._errors_in_place():
            result = with_layer_edits(self.result, self.viewer.layers)
            message = " ".join([f"Saved in {folder}.", *result.warnings[len(self.result.warnings) :]])
            self._start(lambda _: save(result, folder), "Saving", None, lambda _: self._aside(message))

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        """Show a new result, and return the figures to list under the buttons."""
        show_over(result, self.viewer, placement, layer)
        return result.summary

    def _lay_out(self, about: str, usual: Sequence[Field | QtWidgets.QWidget], rare: Sequence[Field]) -> None:
        self.run_button = button("Run", "Run in the background. Running again updates the layers.", self.run)
        self.cancel_button = button("Cancel", "Stop the run.", self.cancel)
        self.script_button = button("Copy as script", "Copy Python that runs these settings.", self._copy_script)
        self.export_button = button(
            "Export settings…", "Save these settings, for `medgpu batch` to run on a cohort.", self._ask_for_settings
        )
        self.save_button = button("Save result…", "Save the maps, tables and settings.", self._ask_and_save)

        if self._public_name not in OPERATORS:
            self.export_button.hide()
        introduction, folded = QtWidgets.QLabel(about), form(rare)
        introduction.setWordWrap(True)
        self.more_button = unfolder(folded)
        self._inputs = column(*[introduction] * bool(about), form(usual), self.more_button, folded)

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
        self._column.addWidget(row(self.run_button, self.cancel_button, self.save_button))
        self._column.addWidget(row(self.script_button, self.export_button))
        for widget in (self.bar, self._note, self.report):
            self._column.addWidget(widget)
        self._note.hide()
        self.setWidget(content)

    def _follow_layers(self) -> None:
        for field in self.fields.values():
            field.refresh()
        needs = (self._task and self._task.needs) or ()
        if closed := [layer for layer in needs if layer not in self.viewer.layers]:
            self._abandon(f"Cancelled, because {closed[0].name} was closed.")

    def _show_state(self) -> None:
        super()._show_state()
        self.run_button.setEnabled(not self.busy)
        self.cancel_button.setEnabled(self._task is not None and self._task.needs is not None)  # saving cannot stop
        self.save_button.setEnabled(self.result is not None and not self.busy)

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
        name = f"{self._public_name.replace('.', '-')}.json"
        if path := QtWidgets.QFileDialog.getSaveFileName(self, "Export the settings", name, "Settings (*.json)")[0]:
            self.export_settings(Path(path))
