"""Converts a folder of pyprob's files, without pyprob."""

from __future__ import annotations

import shlex
import struct
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any

from tracestore.errors import UnstorableError
from tracestore.interop.pyprob.listing import PREFIX, SourceFile, list_files
from tracestore.interop.pyprob.pickles import Loader, plain
from tracestore.interop.pyprob.shelves import blaming, damaged, open_shelf
from tracestore.interop.pyprob.traces import UnstorableTagError, convert, convert_result
from tracestore.jobs.importing import Start, pack_runs
from tracestore.simulate.simulator import warn_of_unknown_families
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Location, is_url, local_path
from tracestore.trace.site import TAG, make_site
from tracestore.trace.trace import Trace
from tracestore.trace.variable import from_bytes

#: A larger file is cut into parts, so that workers can share it and less is lost to a kill.
_PART_TRACES = 50_000
_WEIGHT_SITE = make_site(*["pyprob_log_weight"] * 2, TAG, ("number", "float64", ()), None, ())


def recognizes(path: Location) -> bool:
    return not is_url(str(path)) and any(local_path(path).glob(PREFIX + "*"))


class PyprobImporter:
    """
    Args:
        drop_tags: The names of tags to leave out wherever they hold what can't be stored.
    """

    def __init__(self, path: Location, *, drop_tags: Iterable[str] = ()) -> None:
        self._drop_tags = frozenset(drop_tags)
        if isinstance(drop_tags, str) or not all(isinstance(n, str) for n in self._drop_tags):
            raise TypeError(f"drop_tags must be a list of names, not {drop_tags!r}")
        self._folder = local_path(path)
        files = list_files(self._folder)
        self._parts = [
            (file, range(start, min(start + _PART_TRACES, file.count)))
            for file in files
            for start in range(0, file.count, _PART_TRACES)
        ]
        self.source = checksummed_json.digest([astuple(file) for file in files])
        # `drop_tags` decides whether a part converts, not what it then holds. So it isn't an
        # option, and an import that stopped at a tag continues once that tag is named.
        self.options: dict[str, Any] = {"format": "pyprob"}
        self.metadata: dict[str, Any] = {}
        self.counts: list[int | None] = [len(indices) for _, indices in self._parts]

    def start(self, part: int) -> Start:
        file, indices = self._parts[part]
        return Start(str(self._folder / file.name), file.origin, indices.start)

    def read(self, part: int) -> Iterator[Rows]:
        told: set[str] = set()
        for rows in pack_runs(self._traces(*self._parts[part])):
            warn_of_unknown_families(rows.site_table.opaque_sites(), told)
            yield rows

    def _traces(
        self, file: SourceFile, indices: range
    ) -> Iterator[tuple[Trace, tuple[int, int, None]]]:
        path, loader = self._folder / file.name, Loader()
        with blaming(path), open_shelf(path) as fetch:
            for index in indices:
                try:
                    stored = fetch(str(index))
                    if stored is None:
                        raise LookupError("it is missing")
                    trace = self._convert(loader.loads(stored))
                except UnstorableTagError as error:
                    raise UnstorableError(
                        f"trace {index} of {path}: {error}. To import without it, add "
                        f"--drop-tag {shlex.quote(error.args[1])} (in Python, drop_tags)"
                    ) from None
                except UnstorableError as error:
                    raise UnstorableError(f"trace {index} of {path}: {error}") from None
                except Exception as error:
                    raise damaged(f"trace {index} of {path}", error) from error
                yield trace, (file.origin, index, None)

    def _convert(self, source: Any) -> Trace:
        variables, weight = convert(source, False, self._drop_tags)
        # pyprob's weight covers variables that its pruning removed, so it can't be derived later.
        own_weight = struct.pack("<d", float(plain(source.log_importance_weight)))
        variables.append(from_bytes(_WEIGHT_SITE, own_weight, b"", b""))
        return Trace(variables + convert_result(source, self._drop_tags), weight)
