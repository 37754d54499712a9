"""The statements of a model.

This module can't move: a job describes a model's arguments by their qualified names, and a model
may take these functions as arguments.
"""

from __future__ import annotations

from typing import Any, TypeVar

from tracestore.simulate.recording.recorder import active_recorder, note_unrecorded

T = TypeVar("T")


def sample(
    name: str, distribution: Any, *, control: bool = True, value: Any = None, where: Any = None
) -> Any:
    """Draws a random choice and returns it.

    Args:
        name: Names the choice. If a run uses a name again, as in a loop, each use gets an address
            of its own.
        distribution: The prior, such as a distribution of torch's. The value has its shape.
        control: If false, the choice isn't inferred, and pruning drops it.
        value: What your own code drew, for example with scipy. It is recorded in place of a draw,
            and the distribution may then be None. Go on with the value that is returned.
        where: In a vectorized model, a boolean mask of the rows that execute this statement. The
            other rows get a value too, but record nothing.
    """
    if not hasattr(distribution, "sample") and (value is None or distribution is not None):
        raise _not_a_distribution("sample", name, distribution)
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
        return distribution.sample() if value is None else value
    return recorder.sample(name, distribution, control, value, where)


def observe(name: str, distribution: Any, value: Any = None, *, where: Any = None) -> Any:
    """Records an observation, and returns its value.

    Args:
        name: Names the observation. `posterior` takes the measured value under this name.
        distribution: The likelihood. It may be None if there is a value.
        value: What the model computed. By default a value is drawn from the distribution.
        where: In a vectorized model, a boolean mask of the rows that execute this statement.
    """
    if not hasattr(distribution, "sample") and (value is None or distribution is not None):
        raise _not_a_distribution("observe", name, distribution)
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
        return distribution.sample() if value is None else value
    return recorder.observe(name, distribution, value, where)


def covariate(name: str, value: T, *, where: Any = None) -> T:
    """Records an input that doesn't depend on the choices, such as a design matrix, and returns it.

    It is stored as an observation without a likelihood, so a network sees it. In `posterior` it
    returns the value that was given for it, and the runs keep their weights.

    Args:
        name: Names the input.
        value: A number, an array or a tensor.
        where: In a vectorized model, a boolean mask of the rows that execute this statement.
    """
    if value is None:
        raise TypeError(f"covariate({name!r}, ...) needs a value")
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
        return value
    return recorder.observe(name, None, value, where, is_covariate=True)


def tag(name: str, value: T, *, where: Any = None) -> T:
    """Keeps a value in the trace that is neither a choice nor an observation, and returns it.

    Args:
        name: Names the value.
        value: A tensor, an array, a number, text, or lists and dicts of these.
        where: In a vectorized model, a boolean mask of the rows that execute this statement.
    """
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
    else:
        recorder.tag(name, value, where)
    return value


def _not_a_distribution(statement: str, name: object, found: object) -> TypeError:
    drawn = "distribution.rvs()" if hasattr(found, "rvs") else "..."
    return TypeError(
        f"{statement}({name!r}, ...) takes a name and then a distribution, "
        f"not a {type(found).__name__}; to record what your own code drew, write "
        f"{statement}({name!r}, None, value={drawn})"
    )
