"""The subjects' values for the row of a test's table that is selected."""

from qtpy import QtWidgets

from napari_medgpu.plugin.layers.listing import Listing
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.values_plot import ValuesPlot

_HEIGHTS = (105, 150)


class SubjectValues(QtWidgets.QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._picked: tuple[Listing, int] | None = None
        self.caption = Report()
        self.where = QtWidgets.QComboBox()
        self.where.addItems(["at the peak", "cluster's mean"])
        self.where.setToolTip("These voxels were chosen for being significant, so their values overstate the effect.")
        self.plot = ValuesPlot()
        self.plot.limit_height(*_HEIGHTS)
        heading = QtWidgets.QHBoxLayout()
        heading.addWidget(self.caption, 1)
        heading.addWidget(self.where)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(0)
        column.addLayout(heading)
        column.addWidget(self.plot)
        self.setSizePolicy(QtWidgets.QSizePolicy.Policy.Preferred, QtWidgets.QSizePolicy.Policy.Maximum)
        self.where.currentIndexChanged.connect(self._draw)
        self.hide()

    def present(self, listing: Listing, row: int) -> None:
        self._picked = listing, row
        self._draw()

    def _draw(self) -> None:
        if self._picked is None:
            return
        listing, row = self._picked
        self.caption.tell(listing.title(row))
        self.where.setVisible(listing.values is not None and listing.clusters is not None)
        self.plot.setVisible(listing.values is not None)
        if listing.values is not None:
            self.plot.draw_column(listing.values, listing.column(row, of_cluster=bool(self.where.currentIndex())))
        self.show()
