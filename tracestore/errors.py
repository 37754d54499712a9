"""Defines the errors about data. Wrong arguments raise ValueError or TypeError instead."""


class TraceStoreError(Exception):
    """The base class of every error about data. Catch it to handle all of them.

    A wrong argument raises ValueError or TypeError instead, and a failing disk or network raises
    OSError.
    """


class DatasetNotFoundError(TraceStoreError):
    """Raised when a path or URL is missing, is empty, or holds something other than a dataset."""


class CorruptDatasetError(TraceStoreError):
    """Raised when a file is damaged, so that it doesn't hold what was written to it.

    `tracestore verify` lists a dataset's damaged files, and `tracestore repair` sets them aside. A
    file that can't be read at all raises OSError instead.
    """


class IncompleteDatasetError(TraceStoreError):
    """Raised when a dataset lacks traces, because a job is unfinished or a shelf is missing.

    Run the job again to finish it, or pass `allow_incomplete=True` to read the traces that are
    there.
    """


class MissingFileError(CorruptDatasetError, IncompleteDatasetError):
    """Raised when a finished job's file is gone, so the dataset is damaged and incomplete."""


class FormatVersionError(TraceStoreError):
    """Raised when a later release of tracestore wrote the data. Upgrade tracestore to read it."""

    @classmethod
    def found(cls, where: object, what: str) -> "FormatVersionError":
        """Returns the error for a file, `where`, that uses an unknown feature, `what`."""
        return cls(f"{where} uses {what}, which this release can't read; upgrade tracestore")


class JobConflictError(TraceStoreError):
    """Raised when a job would overwrite another job, mix with it, or store a trace twice.

    The message says what the folder already holds. Repeat that job's options, or write to another
    folder.
    """


class SimulatorError(TraceStoreError):
    """Raised when a run of the model fails, or when the model records nothing.

    For a failed run, the message says how to repeat that run alone.
    """


class RepeatedDrawsError(SimulatorError):
    """Raised when runs of the model repeat one another's random draws.

    Unlike other failed runs, such a run isn't drawn again, because that wouldn't help.
    """


class UnstorableError(TraceStoreError):
    """Raised when a value has a type that can't be stored, or exceeds a limit on size."""


class UnknownFamilyError(TraceStoreError):
    """Raised when a stored distribution can't be rebuilt, because it has no codec or was pruned.

    Call `register_codec` for the distribution's class, both before writing and before reading.
    """


class NotStackableError(TraceStoreError):
    """Raised when values that were asked for as one tensor can't be stacked.

    Either their shapes differ, or some of the traces lack them. The traces of a sub-batch have one
    structure, so their choices always stack.
    """
