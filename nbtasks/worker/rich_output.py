"""`display()`, plots and tqdm bars inside a step."""


def install() -> None:
    """Called once as an executor starts."""


def after_step() -> None:
    """Called when a step's function has ended, before its notes are saved."""
