"""Records a vectorized run: one call of the model that makes many traces, one in each row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.simulate.densities import log_density
from tracestore.simulate.drawing import draw
from tracestore.simulate.handlers import Handler, Statement, Weighted
from tracestore.simulate.recorder import Recorder, TooLongError, address_of, plain_name, score
from tracestore.trace.distributions.batched import capture_rows, restore_rows
from tracestore.trace.executed import Executed, byte_rows, take_rows
from tracestore.trace.forms import Form
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, UNCONTROLLED, make_site
from tracestore.trace.trace import RESULT_ADDRESS
from tracestore.trace.values import capture_numeric, capture_value, numeric_tensor


class _Place(NamedTuple):
    """Where a statement is executed: the fields of a Statement, as numpy has them."""

    addresses: tuple[str, ...]
    name: str | None
    rows: np.ndarray | None
    which: np.ndarray | None


class VectorizedRecorder(Recorder):
    """Keeps each statement whole, with the rows that executed it."""

    def __init__(self, count: int, *options: Any) -> None:
        super().__init__(*options)
        self.count, self.log_weights = count, np.zeros(count)
        self.statements: list[Executed] = []
        self._repeats: dict[str, np.ndarray] = {}
        self._lengths = np.zeros(count, np.int32)
        self._mask = np.ones(count, bool)
        self._rows: np.ndarray | None = None

    def address(self, name: str) -> NoReturn:
        self.count_choice()

    def count_choice(self) -> NoReturn:
        """Only the plug-ins of other frameworks call these two."""
        raise ValueError("vectorize takes models that use tracestore's own sample and observe")

    def sample(self, name: str, prior: Any, control: bool, value: Any, where: Any) -> Any:
        self._check(f"sample({name!r})", prior, value, where)
        place, drawn = self._place(name, where), value is None
        if self.max_length is not None and place is not None:
            self._lengths[slice(None) if place.rows is None else place.rows] += 1
            if self._lengths.max() > self.max_length:
                raise TooLongError(self.max_length)
        if place is not None and control and type(self.handler) is not Handler:
            for at in self._statements(place, self.handler.mixes_addresses):
                own = self._prior_at(at, prior)
                if drawn:
                    value = self._merged(at, self.handler.choose(at, own), value, prior)
                else:
                    answer = self.handler.replace(at, own, numeric_tensor(value)[at.rows])
                    value = self._merged(at, answer, value, prior)
        value = draw(prior) if value is None else value
        self._record(place, CONTROLLED if control else UNCONTROLLED, value, prior)
        return value

    def observe(self, name: str, likelihood: Any, value: Any, where: Any) -> Any:
        self._check(f"observe({name!r})", likelihood, value, where)
        place, given = self._place(name, where), value
        if place is not None and type(self.handler) is not Handler:
            for at in self._statements(place, False):
                own = None if given is None else numeric_tensor(given)[at.rows]
                scored = hasattr(likelihood, "log_prob")
                answer = self.handler.observe(at, _AtRows(likelihood, at) if scored else None, own)
                value = self._merged(at, answer, value, likelihood)
        value = draw(likelihood) if value is None else value
        self._record(place, OBSERVED, value, likelihood)
        return value

    def tag(self, name: str, value: Any, where: Any) -> None:
        value = value if hasattr(value, "shape") else np.asarray(value)
        self._check(f"tag({name!r})", None, value, where)
        place = self._place(name, where)
        if place is None or isinstance(value, torch.Tensor) or value.dtype.kind != "U":
            return self._record(place, TAG, value, None)
        rows = np.arange(self.count) if place.rows is None else place.rows
        for text in np.unique(value[rows]).tolist():
            own = value[rows] == text
            which = None if place.which is None else place.which[own]
            self._record_constant(place._replace(rows=rows[own], which=which), text)

    def finish(self, result: Any, tags: Mapping[str, Any]) -> tuple[list[Executed], np.ndarray]:
        """The statements, and the log weight of each row."""
        for name, value in tags.items():
            self.require_unused(name, name in self._repeats)
            self._record_constant(_Place((address_of(name),), name, None, None), value)
        has_rows = getattr(result, "shape", ())[:1] == (self.count,)
        if result is not None and (not self.prune or (self.handler.keeps_outputs and has_rows)):
            self._check("the model's result", None, result, None)
            self._record(_Place((RESULT_ADDRESS,), None, None, None), RESULT, result, None)
        return self.statements, self.log_weights + self.handler.end()

    def _check(self, statement: str, distribution: Any, value: Any, where: Any) -> None:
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
            mask = torch.as_tensor(where)
            if mask.shape != (self.count,) or mask.dtype is not torch.bool:
                raise ValueError(
                    f"{statement}: where has the shape {list(mask.shape)} and {mask.dtype}, "
                    f"{expected} be [{self.count}] and boolean"
                )

    def _place(self, name: str, where: Any) -> _Place | None:
        """Counts one more use of a name in the rows of a mask. None if there are no such rows."""
        name, rows = plain_name(name), None
        if where is not None:
            mask = torch.as_tensor(where).cpu().numpy()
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

    def _statements(self, place: _Place, mixed: bool) -> list[Statement]:
        """What the handler is asked about: the whole statement, or each of its addresses."""
        rows = torch.arange(self.count) if place.rows is None else torch.from_numpy(place.rows)
        which = None if place.which is None else torch.from_numpy(place.which)
        if mixed or which is None:
            return [Statement(place.addresses, place.name, rows, which)]
        each = enumerate(place.addresses)
        return [Statement((address,), place.name, rows[which == n]) for n, address in each]

    def _prior_at(self, at: Statement, prior: Any) -> Any:
        if prior is None or (at.count == self.count and _is_on_cpu(prior)):
            return prior
        form, matrices = capture_rows(prior, self.count)
        if form[0] == "opaque":
            return _AtRows(prior, at)
        assert at.rows is not None
        rank = len(prior.batch_shape) + len(prior.event_shape) - 1
        return restore_rows(form, [take_rows(m, at.rows.numpy()) for m in matrices], at.count, rank)

    def _merged(self, at: Statement, answer: Weighted | None, value: Any, source: Any) -> Any:
        """The values of all rows, with the handler's answer in those of the statement."""
        if answer is None:
            return value
        assert at.rows is not None
        self.log_weights[at.rows.numpy()] += torch.as_tensor(answer[1]).double().numpy()
        if value is None and at.count == self.count and _is_on_cpu(source):
            return answer[0]
        value = draw(source) if value is None else value
        whole = value if isinstance(value, torch.Tensor) else numeric_tensor(value)
        if whole.shape[1:] != answer[0].shape[1:]:  # A simulator's output of another length.
            whole = whole.new_zeros(self.count, *answer[0].shape[1:])
        whole = whole.index_copy(0, at.rows.to(whole.device), answer[0].to(whole))
        return whole if isinstance(value, torch.Tensor) else whole.numpy()

    def _record(self, place: _Place | None, kind: str, value: Any, distribution: Any) -> None:
        """Copies a statement out, less what pruning leaves out."""
        if place is None or (
            self.prune and kind == UNCONTROLLED and not self.handler.keeps_outputs
        ):
            return
        distribution = None if self.prune and kind == OBSERVED else distribution
        try:
            form, values = self._capture(value, kind in (TAG, RESULT), place)
            family, parameters = None, list[np.ndarray]()
            if distribution is not None:
                family, parameters = capture_rows(distribution, self.count)
        except UnstorableError as error:
            raise UnstorableError(f"{kind} {place.addresses[0]!r}: {error}") from None
        scores = {} if self.prune or distribution is None else score(distribution, value) or {}
        notes = {name: self._capture(each, False, place) for name, each in scores.items()}
        fields = tuple((name, each[0]) for name, each in notes.items())
        sites = [make_site(a, place.name, kind, form, family, fields) for a in place.addresses]
        parameters = [take_rows(matrix, place.rows) for matrix in parameters]
        noted = [each[1] for each in notes.values()]
        self.statements.append(Executed(sites, values, parameters, noted, place.rows, place.which))

    def _capture(self, value: Any, keeps_type: bool, place: _Place) -> tuple[Form, np.ndarray]:
        (kind, dtype, shape), data = capture_numeric(value)
        if shape[:1] != (self.count,):  # A family without a batch_shape has drawn it.
            self._check(f"{place.name!r}", None, np.empty(shape, "V0"), None)
        if keeps_type and not isinstance(value, torch.Tensor):
            kind = "ndarray" if len(shape) > 1 else "number"
        return (kind, dtype, shape[1:]), take_rows(byte_rows(data, self.count), place.rows)

    def _record_constant(self, place: _Place, value: Any) -> None:
        form, data = capture_value(value)
        sites = [make_site(each, place.name, TAG, form, None, ()) for each in place.addresses]
        self.statements.append(Executed(sites, byte_rows(data, 1), (), (), *place[2:]))


class _AtRows:
    """Some rows of a distribution that can't be taken apart."""

    def __init__(self, distribution: Any, at: Statement) -> None:
        self.base_dist, self._rows, self._count = distribution, at.rows, at.count
        self.batch_shape = torch.Size([at.count, *getattr(distribution, "batch_shape", ())[1:]])
        self.event_shape = getattr(distribution, "event_shape", ())

    def sample(self) -> torch.Tensor:
        return self.base_dist.sample().cpu()[self._rows]

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        if getattr(self.base_dist, "batch_shape", ())[:1] == (self._count,) and _is_on_cpu(
            self.base_dist
        ):
            return log_density(self.base_dist, value)
        others = self.base_dist.sample()
        whole = others.new_empty(len(others), *value.shape[1:], dtype=value.dtype)
        whole[:] = others.reshape(len(others), *[1] * (value.ndim - others.ndim), *others.shape[1:])
        whole[self._rows] = value.to(others.device)
        return log_density(self.base_dist, whole).cpu()[self._rows]


def _is_on_cpu(distribution: Any) -> bool:
    """Handlers work on the CPU, and the rows of any other device are brought there."""
    fields = getattr(distribution, "__dict__", {}).values()
    nested = (each for each in fields if isinstance(each, torch.distributions.Distribution))
    tensors = (each for each in fields if isinstance(each, torch.Tensor))
    return all(each.is_cpu for each in tensors) and all(map(_is_on_cpu, nested))
