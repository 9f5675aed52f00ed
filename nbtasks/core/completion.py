"""What tab completion offers."""


def names_without(instance: object, *hidden: str) -> list[str]:
    """For `__dir__`: leaves out the names that other packages of nbtasks use and a user has no need of."""
    return [name for name in object.__dir__(instance) if name not in hidden]
