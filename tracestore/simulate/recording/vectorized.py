"""Records a vectorized run: one call of the model that makes many traces, one in each row."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from tracestore.simulate.recording.recorder import (
    Recorder,
    TooLongError,
    address_of,
    naming_errors,
    plain_name,
)
from tracestore.simulate.recording.selected_rows import (
    SelectedPriors,
    SelectedRows,
    among_draws,
    by_row,
    is_on_cpu,
)
from tracestore.simulate.values.densities import in_support
from tracestore.simulate.values.drawing import draw
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace import limits
from tracestore.trace.distributions.batched import capture_rows, restore_rows
from tracestore.trace.executed import Executed, byte_rows, take_rows
from tracestore.trace.forms import Form
from tracestore.trace.rounding import largest_float
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, UNCONTROLLED, make_site
from tracestore.trace.trace import RESULT_ADDRESS
from tracestore.trace.values import capture_numeric, capture_value, exact_array, numeric_tensor

#: About how much memory a statement takes beside its arrays.
_STATEMENT_BYTES = 1000


class _Place(NamedTuple):
    """The addresses and rows at which a statement is executed. It has the fields of a `Statement`,
    with numpy arrays in place of tensors."""

    addresses: tuple[str, ...]
    name: str | None
    rows: np.ndarray | None
    which: np.ndarray | None

    def only(self, own: np.ndarray) -> _Place:
        """Returns the place with only the rows that a mask over its own rows selects."""
        rows = own.nonzero()[0] if self.rows is None else self.rows[own]
        if self.which is None:
            return self._replace(rows=rows)
        used, which = np.unique(self.which[own], return_inverse=True)
        return _Place(tuple(self.addresses[n] for n in used), self.name, rows, which)


class _RowSizes:
    """Counts the variables and bytes of each row, but only once some row may be past a limit."""

    def __init__(self, count: int) -> None:
        self._count, self._variables, self._bytes = count, 0, 0
        self._exact: np.ndarray | None = None
        self._uncounted: list[tuple[np.ndarray | None, int]] = []

    def add(self, rows: np.ndarray | None, size: int) -> tuple[int, int]:
        """Counts a variable of `size` bytes in some rows.

        Returns:
            The most variables and bytes that a row may have. They are exact if past a limit.
        """
        self._uncounted.append((rows, size))
        self._variables, self._bytes = self._variables + 1, self._bytes + size
        if self._variables > limits.VARIABLES or self._bytes > limits.TRACE_BYTES:
            if self._exact is None:
                self._exact = np.zeros((self._count, 2), np.int64)
            while self._uncounted:
                rows, size = self._uncounted.pop()
                self._exact[slice(None) if rows is None else rows] += 1, size
            self._variables, self._bytes = self._exact.max(0).tolist()
        return self._variables, self._bytes


class VectorizedRecorder(Recorder):
    """Collects a vectorized run. It keeps each statement whole, with the rows that executed it."""

    def __init__(self, count: int, *options: Any) -> None:
        super().__init__(*options)
        self.count, self.log_weights = count, np.zeros(count)
        self.statements: list[Executed] = []
        self._repeats: dict[str, np.ndarray] = {}
        self._lengths = np.zeros(count, np.int32)
        self._mask = np.ones(count, bool)
        self._rows: np.ndarray | None = None
        self._row_sizes = _RowSizes(count)

    def address(self, name: str) -> NoReturn:
        self.count_choice()

    def count_choice(self) -> NoReturn:
        """Raises, as `address` does. Only the plug-ins of other frameworks call these methods."""
        raise ValueError("vectorize takes models that use tracestore's own sample and observe")

    def sample(self, name: str, prior: Any, control: bool, value: Any, where: Any) -> Any:
        self._check(f"sample({name!r})", prior, value, where)
        place, drawn = self._place(name, where), value is None
        if self.max_length is not None and place is not None:
            self._lengths[slice(None) if place.rows is None else place.rows] += 1
            if self._lengths.max() > self.max_length:
                raise TooLongError(self.max_length)
        asks = type(self.handler) is not Handler and (control or self.handler.decides_uncontrolled)
        if place is not None and asks:
            for at in self._statements(place, self.handler.mixes_addresses, control):
                with naming_errors(CONTROLLED, place.addresses[0]):
                    own = self._prior_at(at, prior)
                if drawn:
                    value = self._merged(at, self.handler.choose(at, own), value, prior)
                else:
                    answer = self.handler.replace(at, own, numeric_tensor(value)[at.rows])
                    value = self._merged(at, answer, value, prior)
        value = draw(prior) if value is None else value
        self._record(place, CONTROLLED if control else UNCONTROLLED, value, prior)
        return value

    def observe(
        self, name: str, likelihood: Any, value: Any, where: Any, is_covariate: bool = False
    ) -> Any:
        statement = "covariate" if is_covariate else "observe"
        self._check(f"{statement}({name!r})", likelihood, value, where)
        place, given = self._place(name, where), value
        if place is not None and type(self.handler) is not Handler:
            for at in self._statements(place, False):
                own = None if given is None else numeric_tensor(given)[at.rows]
                assert at.rows is not None
                has_density = hasattr(likelihood, "log_prob")
                rows = SelectedRows(likelihood, at.rows) if has_density else None
                answer = self._ask(at, rows, own, is_covariate)
                value = self._merged(at, answer, value, likelihood)
        value = draw(likelihood) if value is None else value
        self._record(place, OBSERVED, value, likelihood)
        return value

    def tag(self, name: str, value: Any, where: Any) -> None:
        value = _as_rows(value)
        self._check(f"tag({name!r})", None, value, where)
        place = self._place(name, where)
        if place is None or isinstance(value, Tensor) or value.dtype.kind not in "UO":
            self._record(place, TAG, value, None)
        else:
            with naming_errors(TAG, place.addresses[0]):
                self._record_objects(place, value if place.rows is None else value[place.rows])

    def finish(self, result: Any, tags: Mapping[str, Any]) -> tuple[list[Executed], np.ndarray]:
        """Returns the statements, and the log weight of each row."""
        for name, value in tags.items():
            self.require_unused(name, name in self._repeats)
            form, data = capture_value(value)
            site = make_site(address_of(name), name, TAG, form, None, ())
            self.statements.append(Executed([site], byte_rows(data, 1)))
        has_rows = getattr(result, "shape", ())[:1] == (self.count,)
        if result is not None and (not self.prune or (self.handler.keeps_outputs and has_rows)):
            self._check("the model's result", None, result, None)
            self._record(_Place((RESULT_ADDRESS,), None, None, None), RESULT, result, None)
        return self.statements, self.log_weights + self.handler.end()

    def _check(self, statement: str, distribution: Any, value: Any, where: Any) -> None:
        """Raises unless a statement's distribution, value and mask have a row for each trace."""
        expected = f"but this call of the model makes {self.count} traces, so it must"
        shapes = {}
        if hasattr(distribution, "batch_shape"):
            shapes["its distribution has the batch shape"] = distribution.batch_shape
        if value is not None:
            shapes["its value has the shape"] = getattr(value, "shape", None) or np.shape(value)
        for what, shape in shapes.items():
            if tuple(shape[:1]) != (self.count,):
                hint = "; use .expand([n]) on it" * ("distribution" in what)
                raise ValueError(
                    f"{statement}: {what} {list(shape)}, {expected} be [{self.count}, ...]{hint}"
                )
        if where is not None:
            mask = where if isinstance(where, Tensor) else np.asarray(where)
            if mask.shape != (self.count,) or mask.dtype not in (torch.bool, np.bool_):
                raise ValueError(
                    f"{statement}: where has the shape {list(mask.shape)} and {mask.dtype}, "
                    f"{expected} be [{self.count}] and boolean"
                )

    def _place(self, name: str, where: Any) -> _Place | None:
        """Counts a use of a name in the rows of a mask. Returns its place, or None for no rows."""
        name, rows = plain_name(name), None
        if where is not None:
            mask = where.cpu().numpy() if isinstance(where, Tensor) else np.asarray(where)
            if not np.array_equal(mask, self._mask):  # The packer is quicker if rows are shared.
                self._mask, self._rows = mask.copy(), None if mask.all() else mask.nonzero()[0]
            if (rows := self._rows) is not None and not len(rows):
                return None
        if (repeats := self._repeats.get(name)) is None:
            repeats = self._repeats[name] = np.zeros(self.count, np.int32)
        own = slice(None) if rows is None else rows
        repeats[own] = uses = repeats[own] + 1
        if uses.min() == uses.max():
            return _Place((address_of(name, int(uses[0])),), name, rows, None)
        distinct, which = np.unique(uses, return_inverse=True)
        return _Place(tuple(address_of(name, use) for use in distinct.tolist()), name, rows, which)

    def _statements(self, place: _Place, mixed: bool, control: bool = True) -> list[Statement]:
        """Returns what to ask the handler about: the whole statement, or each of its addresses."""
        rows = torch.arange(self.count) if place.rows is None else torch.from_numpy(place.rows)
        which = None if place.which is None else torch.from_numpy(place.which)
        if mixed or which is None:
            return [Statement(place.addresses, place.name, rows, which, control)]
        return [
            Statement((address,), place.name, rows[which == number], None, control)
            for number, address in enumerate(place.addresses)
        ]

    def _prior_at(self, at: Statement, prior: Any) -> Any:
        """Returns the prior of the rows that execute a statement, on the CPU."""
        if prior is None or (at.count == self.count and is_on_cpu(prior)):
            return prior
        form, matrices = capture_rows(prior, self.count)
        assert at.rows is not None
        if form[0] == "opaque":
            return SelectedPriors(prior, at.rows)
        rank = len(prior.batch_shape) + len(prior.event_shape) - 1
        return restore_rows(form, [take_rows(m, at.rows.numpy()) for m in matrices], at.count, rank)

    def _merged(self, at: Statement, answer: Weighted | None, value: Any, source: Any) -> Any:
        """Returns the values of all rows, with the handler's answer in the statement's rows."""
        if answer is None:
            return value
        assert at.rows is not None
        self.log_weights[at.rows.numpy()] += torch.as_tensor(answer[1]).double().numpy()
        if value is None and at.count == self.count and is_on_cpu(source):
            return answer[0]
        value = draw(source) if value is None else value
        whole = value if isinstance(value, Tensor) else numeric_tensor(value)
        if whole.shape[1:] != answer[0].shape[1:]:  # A simulator's output of another length.
            whole = whole.new_zeros(self.count, *answer[0].shape[1:])
        whole = whole.to(torch.promote_types(whole.dtype, answer[0].dtype))
        whole = whole.index_copy(0, at.rows.to(whole.device), answer[0].to(whole))
        return whole if isinstance(value, Tensor) else whole.numpy()

    def _record(self, place: _Place | None, kind: str, value: Any, distribution: Any) -> None:
        """Records a copy of a statement, less what pruning leaves out."""
        if place is None:
            return
        if self.prune and kind == UNCONTROLLED and not self.handler.keeps_outputs:
            self.size.add_pruned(place.addresses[0])
            return
        distribution = None if self.prune and kind == OBSERVED else distribution
        if isinstance(value, list | tuple) and kind != RESULT:
            rows = range(self.count) if place.rows is None else place.rows
            for number in filter(None, (largest_float(value[row]) for row in rows)):
                self.rounding.add(str(place.name), number)
        with naming_errors(kind, place.addresses[0]):
            family, parameters = None, list[np.ndarray]()
            if distribution is not None:
                family, parameters = capture_rows(distribution, self.count)
            for own, scores in self._scored(place, None if self.prune else distribution, value):
                form, values = self._capture(value, kind in (TAG, RESULT), own)
                notes = [] if scores is None else [self._capture(scores, False, own)]
                fields = tuple(("log_prob", each) for each, _ in notes)
                sites = [make_site(a, own.name, kind, form, family, fields) for a in own.addresses]
                beside = [take_rows(each, own.rows) for each in parameters], [m for _, m in notes]
                self._keep(Executed(sites, values, *beside, own.rows, own.which))

    def _keep(self, statement: Executed) -> None:
        address, rows, which = statement.sites[0].address, statement.rows, statement.which
        matrices = statement.value, *statement.distribution, *statement.notes
        held = _STATEMENT_BYTES + sum(matrix.nbytes for matrix in matrices)
        if rows is not None and not (self.statements and rows is self.statements[-1].rows):
            held += rows.nbytes
        self.size.hold(address, held + (0 if which is None else which.nbytes), "lower vectorize")
        largest = self._row_sizes.add(rows, sum(matrix.shape[1] for matrix in matrices))
        self.size.check_trace(address, *largest)
        self.statements.append(statement)

    def _scored(
        self, place: _Place, distribution: Any, value: Any
    ) -> list[tuple[_Place, Tensor | None]]:
        """Divides a place into rows with their log-probabilities, and rows without any.

        Only a row whose own value is outside the support goes without.
        """
        if distribution is None:
            return [(place, None)]
        if (scores := _scores(distribution, value)) is not None:
            return [(place, scores)]
        if not isinstance(distribution, torch.distributions.Distribution):
            return [(place, None)]
        value = torch.as_tensor(value)
        inside = by_row(partial(in_support, distribution), distribution, value).cpu()
        if not inside.ndim or inside.all():
            return [(place, None)]
        inside = inside.reshape(self.count, -1).all(1)
        scores = _scores(distribution, among_draws(distribution, inside, value[inside]))
        own = inside.numpy() if place.rows is None else inside.numpy()[place.rows]
        both = (own, scores), (~own, None)
        return [(place.only(rows), each) for rows, each in both if rows.any()]

    def _capture(self, value: Any, keeps_type: bool, place: _Place) -> tuple[Form, np.ndarray]:
        """Returns the form of one row's value, and a matrix with the bytes of the place's rows."""
        (kind, dtype, shape), data = capture_numeric(value)
        if shape[:1] != (self.count,):  # A family without a batch_shape has drawn it.
            self._check(f"{place.name!r}", None, np.empty(shape, "V0"), None)
        if keeps_type and not isinstance(value, Tensor):
            kind = "ndarray" if len(shape) > 1 else "number"
        return (kind, dtype, shape[1:]), take_rows(byte_rows(data, self.count), place.rows)

    def _record_objects(self, place: _Place, objects: np.ndarray) -> None:
        """Records tags that aren't numbers, as one statement for each form and size."""
        picks = np.arange(len(objects))
        if objects.dtype.kind == "U" and objects.ndim == 1:
            objects, picks = np.unique(objects, return_inverse=True)
        captured, kinds = list(map(capture_value, objects.tolist())), dict[tuple[Form, int], int]()
        numbers = [kinds.setdefault((form, len(data)), len(kinds)) for form, data in captured]
        labels, stored = np.take(numbers, picks), np.array([each[1] for each in captured], object)
        for (form, size), number in kinds.items():
            own, data = place.only(labels == number), stored[picks[labels == number]]
            sites = [make_site(each, own.name, TAG, form, None, ()) for each in own.addresses]
            matrix = np.frombuffer(b"".join(data), np.uint8).reshape(len(data), size)
            self._keep(Executed(sites, matrix, (), (), own.rows, own.which))


def _scores(distribution: Any, value: Any) -> Tensor | None:
    try:
        return by_row(distribution.log_prob, distribution, torch.as_tensor(value))
    except (NotImplementedError, AttributeError, ValueError):
        # A simulator's own family may only sample, and torch won't score outside the support.
        return None


def _as_rows(tag: Any) -> Any:
    """Returns a tag as an array, which holds Python objects unless all are numbers or all text."""
    if isinstance(tag, Tensor | np.ndarray):
        return tag
    if not isinstance(tag, list | tuple):
        return np.asarray(tag)
    with suppress(ValueError):  # They differ in length.
        if (array := exact_array(tag)).dtype.kind in "biufc":
            return array
    return np.array(tag) if set(map(type, tag)) == {str} else np.fromiter(tag, object)
