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
    """Draws a random choice, and records it in the current trace.

    Outside a recorded run it only draws, so a model can also be called as a plain function.

    Args:
        name: The name of the choice. If a run uses a name again, as in a loop, each use gets an
            address of its own: "z", "z#2" and so on.
        distribution: The prior, such as a distribution from `torch.distributions`. In a vectorized
            model for n traces, its batch shape is [n, ...].
        control: If false, no network or proposal draws the choice. It always comes from the prior,
            and is stored only with `prune=False`.
        value: What your own code drew, for example with scipy. It is recorded in place of a draw,
            and the distribution may then be None. Go on with the value that is returned, since
            `posterior` may replace it.
        where: In a vectorized model, a boolean mask of the shape [n] for the rows that execute this
            statement. The other rows get a value too, but record nothing.

    Returns:
        The value of the choice. A draw is a tensor of the shape `batch_shape + event_shape`.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     for _ in range(2):
        ...         ts.sample("z", Normal(0.0, 1.0))
        >>> [variable.address for variable in ts.record(model).variables]
        ['z', 'z#2']
    """
    if not hasattr(distribution, "sample") and (value is None or distribution is not None):
        raise _not_a_distribution("sample", name, distribution)
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
        return distribution.sample() if value is None else value
    return recorder.sample(name, distribution, control, value, where)


def observe(name: str, distribution: Any, value: Any = None, *, where: Any = None) -> Any:
    """Records an observation, which is what an experiment would measure, in the current trace.

    Don't put your measured data in the model. The model simulates the observation, and `posterior`
    takes the measured value.

    Args:
        name: The name of the observation. `posterior` takes the measured value under this name.
        distribution: The likelihood, or None if there is only a value. In a vectorized model for n
            traces, its batch shape is [n, ...].
        value: What the model computed: a number, an array or a tensor, of the shape [n, ...] in a
            vectorized model. By default a value is drawn from the distribution.
        where: In a vectorized model, a boolean mask of the shape [n] for the rows that execute this
            statement.

    Returns:
        The value that was given or drawn, or in `posterior` the measured one.
    """
    if not hasattr(distribution, "sample") and (value is None or distribution is not None):
        raise _not_a_distribution("observe", name, distribution)
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
        return distribution.sample() if value is None else value
    return recorder.observe(name, distribution, value, where)


def covariate(name: str, value: T, *, where: Any = None) -> T:
    """Records an input that doesn't depend on the choices, such as a design matrix.

    It is stored as an observation without a likelihood, so a network sees it. Unlike other such
    observations, it lets the runs of `posterior` keep their weights.

    Args:
        name: The name of the input. `posterior` takes the real value under this name.
        value: A number, an array or a tensor, of the shape [n, ...] in a vectorized model for n
            traces.
        where: In a vectorized model, a boolean mask of the shape [n] for the rows that execute this
            statement.

    Returns:
        `value`, or in `posterior` the value that was given for the input.
    """
    if value is None:
        raise TypeError(f"covariate({name!r}, ...) needs a value")
    if (recorder := active_recorder()) is None:
        note_unrecorded(name)
        return value
    return recorder.observe(name, None, value, where, is_covariate=True)


def tag(name: str, value: T, *, where: Any = None) -> T:
    """Records a value that is neither a choice nor an observation, such as a diagnostic.

    Args:
        name: The name of the value.
        value: A tensor, an array, a number, text, or lists and dicts of these. In a vectorized
            model for n traces, it has n rows or items.
        where: In a vectorized model, a boolean mask of the shape [n] for the rows that execute this
            statement.

    Returns:
        `value`, unchanged.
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
