"""The address dictionary. A *site* is an address with the form of what is stored there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracestore.errors import CorruptDatasetError, FormatVersionError, UnstorableError
from tracestore.lazy import cached_property
from tracestore.trace import forms
from tracestore.trace.site import CONTROLLED, KINDS, OBSERVED, Site, parse_site


def value_in_parameters(site: Site) -> int:
    """Returns how many bytes of a site's value are in PARAMETERS. LATENTS is float32, so a choice
    of another dtype is also kept exactly there."""
    return site.value_size if site.kind == CONTROLLED and site.value[1] != "float32" else 0


def value_in_extras(site: Site) -> int:
    """Returns how many bytes of a site's value are in EXTRAS, which holds the values of variables
    that are neither controlled nor observed."""
    return 0 if site.kind in (CONTROLLED, OBSERVED) else site.value_size


def _parameters_size(site: Site) -> int:
    return value_in_parameters(site) + site.distribution_size if site.kind == CONTROLLED else 0


def _extras_size(site: Site) -> int:
    distribution = 0 if site.kind == CONTROLLED else site.distribution_size
    return value_in_extras(site) + distribution + site.notes_size


class SiteTable:
    """The sites of a dataset by number. Most properties are arrays with an item for each site.

    Sites are parsed only when a property needs them, since moving rows takes their text alone.

    Attributes:
        hidden: The addresses of observations that a reader chose not to load.
        memo: What readers have worked out about these sites, kept for the next batch.
    """

    def __init__(
        self,
        texts: Sequence[bytes],
        location: str = "a batch",
        hidden: frozenset[str] = frozenset(),
    ) -> None:
        self.texts, self.location, self.hidden = texts, location, hidden
        self.memo: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (b"\n".join(self.texts), self.location, self.hidden)

    def site(self, number: int) -> Site:
        """Returns one site, without parsing the others."""
        return self._parse(self.texts[number])

    @cached_property
    def sites(self) -> list[Site]:
        return [self._parse(text) for text in self.texts]

    @cached_property
    def numbers(self) -> dict[bytes, int]:
        """The number of each site, by its text."""
        return {text: number for number, text in enumerate(self.texts)}

    @cached_property
    def addresses(self) -> list[str]:
        """The distinct addresses in alphabetical order, so that sorting a dataset changes no id."""
        return sorted({site.address for site in self.sites})

    @cached_property
    def site_addresses(self) -> np.ndarray:
        return np.array([site.address for site in self.sites], object)

    @cached_property
    def address_ids(self) -> np.ndarray:
        ids = {address: number for number, address in enumerate(self.addresses)}
        return self._each(lambda site: ids[site.address])

    @cached_property
    def by_address(self) -> dict[str | None, list[int]]:
        """The numbers of the visible sites at each address."""
        return self._index(lambda site: site.address)

    @cached_property
    def by_name(self) -> dict[str | None, list[int]]:
        """The numbers of the visible sites with each name."""
        return self._index(lambda site: site.name)

    @cached_property
    def form_ids(self) -> np.ndarray:
        """A number for each site, which is equal for sites whose values and distributions stack."""
        ids: dict[Any, int] = {}
        return self._each(lambda s: ids.setdefault((s.kind, s.value, s.distribution), len(ids)))

    @cached_property
    def kinds(self) -> np.ndarray:
        return self._each(lambda site: KINDS.index(site.kind))

    @cached_property
    def controlled(self) -> np.ndarray:
        return self.kinds == KINDS.index(CONTROLLED)

    @cached_property
    def observed(self) -> np.ndarray:
        return (self.kinds == KINDS.index(OBSERVED)) & self.visible

    @cached_property
    def visible(self) -> np.ndarray:
        return self._each(self.shows).astype(bool)

    @cached_property
    def widths(self) -> np.ndarray:
        """How many float32 numbers each site has in LATENTS."""
        return self._each(lambda site: site.width)

    @cached_property
    def all_scalars(self) -> bool:
        return all(site.width == 1 for site in self.sites if site.kind == CONTROLLED)

    @cached_property
    def parameters_sizes(self) -> np.ndarray:
        return self._each(_parameters_size)

    @cached_property
    def observed_sizes(self) -> np.ndarray:
        return self._each(lambda s: s.value_size if s.kind == OBSERVED and not s.large else 0)

    @cached_property
    def extras_sizes(self) -> np.ndarray:
        return self._each(_extras_size)

    @cached_property
    def large(self) -> np.ndarray:
        return self._each(lambda site: site.large)

    @cached_property
    def large_sizes(self) -> np.ndarray:
        """The size in bytes of each site's value if it is a large observation, and otherwise
        zero."""
        return self._each(lambda site: site.value_size if site.large else 0)

    @cached_property
    def textual(self) -> np.ndarray:
        """Whether each site's value is stored as JSON text."""
        return self._each(lambda site: site.value == forms.JSON)

    def opaque_sites(self) -> list[Site]:
        """Returns the sites whose distribution couldn't be stored, as its family had no codec."""
        suspects = [self._parse(text) for text in self.texts if b'["opaque",' in text]
        return [s for s in suspects if s.distribution and s.distribution[0] == "opaque"]

    def knows(self, key: str) -> bool:
        """Returns whether any visible site has this address or name."""
        return key in self.by_address or key in self.by_name

    def shows(self, site: Site) -> bool:
        """Returns whether a site is visible, which all are except hidden observations."""
        return site.kind != OBSERVED or site.address not in self.hidden

    def _each(self, measure: Callable[[Site], int]) -> np.ndarray:
        return np.array([measure(site) for site in self.sites], np.int64)

    def _index(self, key: Callable[[Site], str | None]) -> dict[str | None, list[int]]:
        index: dict[str | None, list[int]] = {}
        for number, site in enumerate(self.sites):
            if self.shows(site):
                index.setdefault(key(site), []).append(number)
        return index

    def _parse(self, text: bytes) -> Site:
        try:
            return parse_site(text)
        except forms.UnknownFormError as error:
            raise FormatVersionError.found(self.location, str(error)) from None
        except (ValueError, UnstorableError) as error:
            raise CorruptDatasetError(f"{self.location}: bad address dictionary: {error}") from None


def split_lines(data: bytes) -> list[bytes]:
    return data.split(b"\n") if data else []


def _unpickle(lines: bytes, location: str, hidden: frozenset[str]) -> SiteTable:
    return SiteTable(split_lines(lines), location, hidden)
