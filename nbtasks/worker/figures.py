"""The Matplotlib backend of executors: as in a cell, figures are displayed by `show()` and at the step's end."""

from typing import Any

from matplotlib import pyplot
from matplotlib._pylab_helpers import Gcf
from matplotlib.backends.backend_agg import FigureCanvasAgg

from nbtasks.worker.output import own_output
from nbtasks.worker.rich_output import display


class FigureCanvas(FigureCanvasAgg):
    """Knows which step made it, where several share the process."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.shown_in = own_output.get()


def show(*args: Any, **options: Any) -> None:
    for manager in sorted(Gcf.get_all_fig_managers(), key=lambda manager: manager.num):
        if getattr(manager.canvas, "shown_in", None) not in (None, own_output.get()):
            continue
        figure = manager.canvas.figure
        try:
            display(figure)
        except Exception as error:  # the step's outcome stands
            print(f"[A figure could not be drawn. {type(error).__name__}: {error}]")
        pyplot.close(figure)
