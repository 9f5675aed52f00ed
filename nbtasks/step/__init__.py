"""Running one step: the same code in an executor and in an eager run."""
