"""Exceptions that the CLI prints as a message, without a traceback."""


class SweepError(Exception):
    """The base class of the errors that abort a command."""

    exit_status = 1


class UsageError(SweepError):
    """A grid or an argument is invalid. It is raised before any training starts."""

    exit_status = 2


class StoreError(SweepError, OSError):
    """The store is full, unreachable or leased by another sweep. No cell is marked as failed."""


class MissingFileError(SweepError, FileNotFoundError):
    """A file of the store does not exist, or was corrupt and has just been quarantined."""
