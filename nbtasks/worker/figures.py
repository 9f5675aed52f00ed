"""The Matplotlib backend of executors: as in a cell, figures are displayed by `show()` and at the step's end."""

from typing import Any

from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg

from nbtasks.worker.rich_output import display

FigureCanvas = FigureCanvasAgg


def show(*args: Any, **options: Any) -> None:
    for number in pyplot.get_fignums():
        figure = pyplot.figure(number)
        try:
            display(figure)
        except Exception as error:  # the step's outcome stands
            print(f"[A figure could not be drawn. {type(error).__name__}: {error}]")
        pyplot.close(figure)
