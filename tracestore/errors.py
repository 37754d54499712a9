"""Errors about data. Wrong arguments raise ValueError or TypeError instead."""


class TraceStoreError(Exception):
    """The base of every error about data."""


class DatasetNotFoundError(TraceStoreError):
    """The path is missing, empty or holds something other than a dataset."""


class CorruptDatasetError(TraceStoreError):
    """A file doesn't hold what was written to it. One that can't be read raises OSError."""


class IncompleteDatasetError(TraceStoreError):
    """Traces that belong to the dataset aren't there."""


class MissingFileError(CorruptDatasetError, IncompleteDatasetError):
    """A file of a finished job is gone: damage, which also leaves the dataset incomplete."""


class FormatVersionError(TraceStoreError):
    """A later release wrote the data."""

    @classmethod
    def found(cls, where: object, what: str) -> "FormatVersionError":
        return cls(f"{where} uses {what}, which this release can't read; upgrade tracestore")


class JobConflictError(TraceStoreError):
    """The folder holds a job that the requested one would overwrite or be mixed into."""


class SimulatorError(TraceStoreError):
    """A run of the model failed, and the message says how to repeat it; or none records."""


class RepeatedDrawsError(SimulatorError):
    """Runs of the model repeat one another's random draws, so drawing one again doesn't help."""


class UnstorableError(TraceStoreError):
    """A value has no stored form, or is past a limit."""


class UnknownFamilyError(TraceStoreError):
    """A distribution can't be rebuilt, because its family has no codec."""


class NotStackableError(TraceStoreError):
    """Values that were asked for as one tensor differ in shape, or some traces lack them."""
