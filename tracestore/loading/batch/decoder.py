"""Makes tensors, distributions and traces from rows. Each is built afresh, so that changing one in
place never alters a later read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tracestore.errors import CorruptDatasetError, NotStackableError, UnknownFamilyError
from tracestore.storage.columnar import columns, sparse
from tracestore.storage.columnar.columns import Buffer
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.devices import to_device
from tracestore.trace.distributions.codecs import restore_distribution
from tracestore.trace.site import CONTROLLED, OBSERVED, Site
from tracestore.trace.tensors import stack_rows
from tracestore.trace.trace import Trace, lookup_error
from tracestore.trace.values import restore_value
from tracestore.trace.variable import from_bytes

KEY_BYTES = columns.STRUCTURE_FIELDS.itemsize
_DIGEST_AT = KEY_BYTES - 8
_MEMO_SIZE = 4096
#: The places of a structure's choices are kept if it has at most so many.
_MEMO_CHOICES = 64


class Place(NamedTuple):
    """Where an observation is stored in the rows that have it.

    Attributes:
        slot: For a large observation, its number among the large ones of a trace. Otherwise None.
        offset, row_bytes: For a small observation, where it starts in a row of OBSERVED, and the
            size of that row.
        item: The numpy dtype of one whole value, if it is small and `from_numpy` gives the right
            torch dtype. Otherwise None.
    """

    site: Site
    slot: int | None
    offset: int
    row_bytes: int
    #: One value as a numpy item, if it is small and from_numpy gives its dtype; otherwise None.
    item: np.dtype | None


class BatchDecoder:
    """Turns some rows into tensors, distributions and traces. Every view of a batch uses it.

    Attributes:
        staged: Tensors that were moved or pinned ahead of use: observations by address, and the
            flat latents under None.
        ready: Values of all the rows that were stacked in advance, by key. Each is given once.
        asked: If it isn't None, the keys that are stacked for all the rows are added to it.
    """

    __slots__ = (
        "_observed",
        "_shared",
        "_structures",
        "_variables",
        "asked",
        "device",
        "ready",
        "rows",
        "staged",
    )

    def __init__(self, rows: Rows, device: torch.device | None = None) -> None:
        self.rows, self.device = rows, device
        self.staged: dict[str | None, torch.Tensor] = {}
        self.ready: dict[str, torch.Tensor] = {}
        self.asked: set[str] | None = None
        self._structures: bytes | None = None
        self._variables: VariableIndex | None = None
        self._observed: Buffer | None = None
        self._shared: dict[str, Place] | None = None

    @property
    def structures(self) -> bytes:
        """The STRUCTURE column."""
        if self._structures is None:
            self._structures = bytes(self.rows.data(columns.STRUCTURE))
        return self._structures

    @property
    def variables(self) -> VariableIndex:
        if self._variables is None:
            self._variables = VariableIndex(self.rows)
        return self._variables

    def deliver(self, value: Any) -> Any:
        """Moves a tensor to the batch's device. Any other value is returned as it is."""
        if self.device is None or not isinstance(value, torch.Tensor):
            return value
        return to_device(value, self.device)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """Returns an array as a tensor on the batch's device. Nothing else may refer to the
        array."""
        return self.deliver(torch.from_numpy(array))

    def weights(self, start: int, stop: int) -> torch.Tensor:
        """Returns the log importance weights of the rows from `start` to `stop`."""
        weights = self.rows.array(columns.WEIGHT, np.float64, self.rows.count)
        return self.tensor(weights[start:stop].copy())

    def has_one_structure(self) -> bool:
        """Returns whether there are rows, and all have the same choices and observations."""
        structures = self.structures
        return bool(structures) and structures.startswith(memoryview(structures)[KEY_BYTES:])

    def shared_places(self) -> dict[str, Place]:
        """Returns the place of each observation by address, or nothing if the rows differ in
        them."""
        if self._shared is None:
            digests = memoryview(self.structures).cast("Q")[_DIGEST_AT // 8 :: KEY_BYTES // 8]
            alike = self.has_one_structure() or (
                digests and digests.tobytes() == digests[:1].tobytes() * len(digests)
            )
            self._shared = self._places(0) if alike else {}
        return self._shared

    def plain(self, key: str) -> np.ndarray | None:
        """Returns a read-only view of a small observation that every row has, [rows, ...]. Returns
        None if the key needs the general way of `stack`."""
        place = (self._shared or self.shared_places()).get(key)
        if place is None or place.item is None or self.device is not None or self.staged:
            return None
        rows, data = self.rows, self._observed
        if data is None:
            data = self._observed = _observed(rows, place)
        return np.ndarray(rows.count, place.item, data, place.offset, (place.row_bytes,))

    def stack(self, key: str, start: int, stop: int, alike: bool = False) -> Any:
        """Returns the values at a key in the rows from `start` to `stop`, [rows, ...].

        Args:
            alike: Whether those rows are known to have the same observations.
        """
        if self.asked is not None and stop - start == self.rows.count:
            self.asked.add(key)
            if key in self.ready:
                return self.ready.pop(key)
        if key in self.staged:
            return self.staged[key][start:stop].clone()
        if (array := self.plain(key)) is not None:
            return torch.from_numpy(array[start:stop].copy())
        place = (self.shared_places() or (self._places(start) if alike else {})).get(key)
        if place is None:
            whole = stop - start == self.rows.count
            if whole and (array := self._plain_choice(key)) is not None:
                return self.tensor(array.copy())
            return self.values(self.find(key, start, stop), strict=True)
        rows, size = self.rows.cut(start, stop), place.site.value_size
        if place.slot is not None:
            matrix = sparse.decode(rows, place.slot, size)
        else:
            matrix = np.frombuffer(_observed(rows, place), np.uint8)
            matrix = matrix.reshape(rows.count, place.row_bytes)
            matrix = matrix[:, place.offset : place.offset + size].copy()
        return self.deliver(stack_rows(place.site.value, matrix))

    def matches(self, key: str, start: int, stop: int) -> np.ndarray:
        """Returns the variable with this address, or else this name, in each row that has one."""
        if not isinstance(key, str):
            raise TypeError(
                f"a batch is indexed by address or name, not by {key!r}; "
                "a DataLoader needs collate_fn=tracestore.collate"
            )
        variables, site_table = self.variables, self.rows.site_table
        owners = variables.owners
        found = variables.find(site_table.by_address.get(key, ()), start, stop)
        if len(found) < stop - start and key in site_table.by_name:
            named = variables.find(site_table.by_name[key], start, stop)
            named = named[~np.isin(owners[named], owners[found])]
            if len(twice := named[1:][np.diff(owners[named]) == 0]):
                clash = named[owners[named] == owners[twice[0]]]
                raise lookup_error(key, [variables.site(v).address for v in clash], True)
            found = np.sort(np.concatenate([found, named]))
        return found

    def find(self, key: str, start: int, stop: int) -> np.ndarray:
        """Returns the variable with this key in each of some rows, and raises if any row has
        none."""
        found, variables = self.matches(key, start, stop), self.variables
        if len(found) == stop - start and start < stop:
            return found
        if not len(found):
            ids = variables.sites[variables.edges[start] : variables.edges[stop]].tolist()
            sites = (self.rows.site_table.sites[number] for number in dict.fromkeys(ids))
            known = [site.address for site in sites if self.rows.site_table.shows(site)]
            error = lookup_error(key, list(dict.fromkeys(known)), False)
            raise KeyError(f"{error.args[0]}; by_address() lists what these traces have")
        raise _not_stackable(
            variables.site(found[0]), f"is in only {len(found)} of the {stop - start} traces"
        )

    def values(self, chosen: np.ndarray, strict: bool = False) -> Any:
        """Returns the values of some variables as one tensor, or as a list if they don't stack. If
        `strict`, choices and observations that don't stack raise an error."""
        variables = self.variables
        site, groups = variables.site(chosen[0]), self.by_form(chosen)
        firsts = [variables.site(group[0]) for group in groups]
        shapes = list(dict.fromkeys(each.value[1:] for each in firsts))
        if len(shapes) == 1 and site.value != forms.JSON:
            parts = [variables.values(group, each) for group, each in zip(groups, firsts)]
            if len(parts) > 1:
                parts = [np.concatenate(parts)[np.argsort(np.concatenate(groups))]]
            return self.deliver(stack_rows(site.value, parts[0]))
        if strict and site.kind in (CONTROLLED, OBSERVED):
            shown = " and ".join(f"{s[0]}{list(s[1])}" if s else "text" for s in shapes[:3])
            raise _not_stackable(site, f"differs between traces: {shown}")
        return self.each_value(chosen)

    def each_value(self, chosen: np.ndarray) -> list[Any]:
        """Returns a list of the values of some variables, as a `Trace` would give them."""
        contents = map(self.variables.contents, chosen.tolist())
        return [self.deliver(restore_value(each.value, data)) for each, data, _, _ in contents]

    def by_form(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Splits variables into groups whose values and distributions stack."""
        if len(chosen) == 1:
            return [chosen]
        ids = self.rows.site_table.form_ids[self.variables.sites[chosen]]
        if (ids == ids[0]).all():
            return [chosen]
        return [chosen[ids == number] for number in np.unique(ids)]

    def distribution(self, chosen: np.ndarray) -> Any:
        """Returns the distributions of some variables as one, with a leading batch dimension."""
        site = self.variables.site(chosen[0])
        if len(self.by_form(chosen)) > 1:
            raise NotStackableError(
                f"the distributions of {site.address!r} differ in family or shape; "
                "use the `parts` of its entry in by_address()"
            )
        return self.restore(site.address, site, self.variables.distributions(chosen, site))

    def restore(self, address: str, site: Site, rows: np.ndarray) -> Any:
        """Builds one batched distribution in the form of a site's, from a row of bytes for each
        item."""
        if site.distribution is None:
            raise UnknownFamilyError(
                f"no distribution was stored for {address!r}"
                + ("; prune=False keeps those of observations" if site.kind == OBSERVED else "")
            )
        rank = 0 if site.value == forms.JSON else len(site.value[2])
        try:
            return restore_distribution(site.distribution, rows, rank, self.device)
        except UnknownFamilyError as error:
            raise UnknownFamilyError(f"{address!r}: {error}") from None

    def traces(self, sources: Sequence[int]) -> list[Trace]:
        """Returns a `Trace` for each row. `sources` has the index of each one's source in a
        stream."""
        rows, variables = self.rows, self.variables
        shown = rows.site_table.visible[variables.sites].tolist()
        edges = variables.edges.tolist()
        weights = rows.array(columns.WEIGHT, np.float64, rows.count).tolist()
        ids = columns.format_ids(rows.data(columns.IDENTITY))
        traces = []
        for row, (start, stop) in enumerate(itertools.pairwise(edges)):
            own = [from_bytes(*variables.contents(v)) for v in range(start, stop) if shown[v]]
            try:
                traces.append(Trace(own, weights[row], id=ids[row], source=sources[row]))
            except ValueError as error:
                raise CorruptDatasetError(f"{rows.site_table.location}: {error}") from None
        return traces

    def _places(self, row: int) -> dict[str, Place]:
        """Returns the places of a row's observations. They are cached under the digest in the row's
        sort key, which saves decoding its sites each time."""
        site_table, at = self.rows.site_table, row * KEY_BYTES
        digest = self.structures[at + _DIGEST_AT : at + KEY_BYTES]
        if (places := site_table.memo.get(digest)) is None:
            laid_out = _lay_out(self._sites_to_remember(row, OBSERVED))
            places = site_table.memo[digest] = {
                place.site.address: place for place in laid_out if site_table.shows(place.site)
            }
        return places

    def _plain_choice(self, key: str) -> np.ndarray | None:
        """Returns a read-only view of a float32 choice if all rows have one structure, and
        otherwise None. It saves decoding the rows' sites."""
        if not self.has_one_structure():
            return None
        structure, rows = self.structures[:KEY_BYTES], self.rows
        length, _, width, _ = columns.STRUCTURE_STRUCT.unpack(structure)
        if length > _MEMO_CHOICES:
            return None
        if (places := rows.site_table.memo.get(structure)) is None:
            choices = self._sites_to_remember(0, CONTROLLED)
            if sum(site.width for site in choices) != width:
                raise rows.misfit(columns.LATENTS)
            places = rows.site_table.memo[structure] = _lay_out_choices(choices)
        if key not in places:
            return None
        offset, item = places[key]
        data = rows.data(columns.LATENTS)
        if len(data) != 4 * width * rows.count:
            raise rows.misfit(columns.LATENTS)
        return np.ndarray(rows.count, item, data, offset, (4 * width,))

    def _sites_to_remember(self, row: int, kind: str) -> list[Site]:
        """Returns a row's sites of one kind, and makes room in the memo for what the caller will
        work out from them."""
        site_table = self.rows.site_table
        if len(site_table.memo) >= _MEMO_SIZE:
            site_table.memo.clear()
        sites = map(site_table.site, self.rows.site_ids_of(row))
        return [site for site in sites if site.kind == kind]


def _observed(rows: Rows, place: Place) -> Buffer:
    """Returns the OBSERVED column, and raises unless its size fits the place of an observation."""
    data = rows.data(columns.OBSERVED)
    if len(data) != rows.count * place.row_bytes:
        raise rows.misfit(columns.OBSERVED)
    return data


def _lay_out(observations: list[Site]) -> list[Place]:
    """Returns the place of each of a trace's observations."""
    row_bytes = sum(site.value_size for site in observations if not site.large)
    places, slot, offset = [], 0, 0
    for site in observations:
        _, dtype, shape = site.value
        plain = not site.large and site.value_size and dtype != "bfloat16"
        item = np.dtype((forms.CARRIERS[dtype], shape)) if plain else None
        places.append(Place(site, slot if site.large else None, offset, row_bytes, item))
        slot, offset = (slot + 1, offset) if site.large else (slot, offset + site.value_size)
    return places


def _lay_out_choices(choices: Iterable[Site]) -> dict[str, tuple[int, np.dtype]]:
    """Returns the offset in a row of LATENTS, and the numpy dtype, of each float32 choice."""
    places, offset = {}, 0
    for site in choices:
        if site.value[1] == "float32" and site.width:
            places[site.address] = offset, np.dtype((np.float32, site.value[2]))
        offset += 4 * site.width
    return places


def _not_stackable(site: Site, why: str) -> NotStackableError:
    kind = "" if site.kind == CONTROLLED else f"kind={site.kind!r}"
    return NotStackableError(f"{site.address!r} {why}; use by_address({kind}) or sub_batches")
