"""User-facing errors. Each message gives the cause, the location and the remedy."""


class RipplewalkError(Exception):
    """The base class of errors that make a command fail."""

    exit_status = 1


class UsageError(RipplewalkError):
    """Invalid arguments or settings."""

    exit_status = 2


class ShutdownError(RipplewalkError):
    """A run cannot continue, but its state is consistent and is stored before the run ends."""

    def __init__(self, cause: RipplewalkError | str) -> None:
        super().__init__(str(cause))
        self.exit_status = getattr(cause, "exit_status", 1)
