"""Imports a folder of pyprob's trace files, without importing pyprob."""

from __future__ import annotations

import shlex
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch

from tracestore.damage import reporting_damage
from tracestore.errors import (
    CorruptDatasetError,
    JobConflictError,
    TraceStoreError,
    UnstorableError,
)
from tracestore.interop.pyprob.listing import PREFIX, SourceFile, list_files
from tracestore.interop.pyprob.pickles import PickleLoader, plain
from tracestore.interop.pyprob.pruned import WeightSurvey, doubtful_variables, unnamed_weight
from tracestore.interop.pyprob.shelves import open_shelf
from tracestore.interop.pyprob.traces import UnstorableTagError, convert, convert_result
from tracestore.jobs.importing import Start, pack_runs
from tracestore.loading.dataset import OfflineDataset
from tracestore.simulate.runner import warn_of_unknown_families
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import LocalFolder, Location, is_url, local_path
from tracestore.storage.manifest.scan import scan_folder
from tracestore.trace.site import TAG, make_site
from tracestore.trace.trace import Trace
from tracestore.trace.variable import from_bytes

#: A larger file is cut into parts, so that workers can share it and less is lost to a kill.
_PART_TRACES = 50_000
#: This many traces, spread over the source, are read first to see what their weights contain and
#: whether the destination already has them.
_SURVEYED_TRACES = 128
#: The key of the job's option that says what the weights contain besides prior inflation of
#: controlled choices.
_OTHER_WEIGHTS = "other weights"
#: The tag that keeps pyprob's own log weight of a trace, which includes the likelihood.
WEIGHT_TAG = "pyprob_log_weight"
_WEIGHT_SITE = make_site(WEIGHT_TAG, WEIGHT_TAG, TAG, ("number", "float64", ()), None, ())


def recognizes(path: Location) -> bool:
    """Returns whether a path is a local folder with pyprob's trace files."""
    return not is_url(str(path)) and any(local_path(path).glob(PREFIX + "*"))


class PyprobImporter:
    """Imports a pyprob dataset. It implements `jobs.importing.Importer`.

    Args:
        path: The folder of `pyprob_traces_*` files.
        drop_tags: The names of the tags to leave out wherever their value can't be stored.
        unnamed_weights: Whether to "keep" or "drop" the weights of the variables that pruning
            removed. With None, a trace that has such weights is an error.
    """

    def __init__(
        self, path: Location, drop_tags: Collection[str] = (), unnamed_weights: str | None = None
    ) -> None:
        self._drop_tags, self._unnamed_weights = drop_tags, unnamed_weights
        self._folder = local_path(path)
        self._files = files = list_files(self._folder)
        self._parts = [
            (file, range(start, min(start + _PART_TRACES, file.count)))
            for file in files
            for start in range(0, file.count, _PART_TRACES)
        ]
        self.source = checksummed_json.digest([astuple(file) for file in files])
        # `drop_tags` decides whether a part converts, not what it then holds. So it isn't an
        # option, and an import that stopped at a tag continues once that tag is named.
        self.options: dict[str, Any] = {"format": "pyprob"}
        self._survey = WeightSurvey(source for source, _ in self._sample())
        others = ["factors and uncontrolled choices"] * self._survey.has_other_weights
        others += ["unnamed variables"] * (unnamed_weights == "keep")
        self.options[_OTHER_WEIGHTS] = " and ".join(others) or None
        self.metadata: dict[str, Any] = {}
        self.counts: list[int | None] = [len(indices) for _, indices in self._parts]

    def check_destination(self, destination: Path) -> None:
        """Raises if the destination has a copy of these traces, or has incomplete weights."""
        jobs = scan_folder(LocalFolder(destination)).jobs if destination.is_dir() else ()
        earlier = [job.plan.options for job in jobs if job.plan.options.get("format") == "pyprob"]
        if self.options[_OTHER_WEIGHTS] and any(_OTHER_WEIGHTS not in each for each in earlier):
            raise JobConflictError(
                f"{destination} holds an import by an earlier release, which left "
                f"{self.options[_OTHER_WEIGHTS]} out of the weights; import into another folder"
            )
        if earlier:
            sample = []
            for source, file in self._sample():
                with suppress(Exception):  # The import itself reports it.
                    sample.append((self._convert(source, ()), file.origin))
            _require_new(sample, self._folder, destination)

    def start(self, part: int) -> Start:
        file, indices = self._parts[part]
        return Start(str(self._folder / file.name), file.origin, indices.start)

    def read(self, part: int) -> Iterator[Rows]:
        told: set[str] = set()
        for rows in pack_runs(self._traces(*self._parts[part])):
            warn_of_unknown_families(rows.site_table.opaque_sites(), told)
            yield rows

    def _sample(self) -> Iterator[tuple[Any, SourceFile]]:
        """Yields some of pyprob's traces, evenly spread over the source."""
        step, first = max(sum(file.count for file in self._files) // _SURVEYED_TRACES, 1), 0
        for file in self._files:
            if indices := range(first, file.count, step):
                yield from ((source, file) for source in self._readable(file, indices))
            first = (first - file.count) % step

    def _readable(self, file: SourceFile, indices: range) -> Iterator[Any]:
        """Yields pyprob's traces up to any damage, which the import reports when it gets there."""
        path, loader = self._folder / file.name, PickleLoader()
        with (
            suppress(CorruptDatasetError, UnstorableError),
            open_shelf(path) as fetch,
            reporting_damage(path, Exception),
        ):
            for index in indices:
                source = loader.loads(fetch(str(index)) or b"")
                if type(source).__name__ == "Trace":
                    yield source

    def _traces(
        self, file: SourceFile, indices: range
    ) -> Iterator[tuple[Trace, tuple[int, int, None]]]:
        """Yields some traces of a file, each with the parts of its id."""
        path, loader = self._folder / file.name, PickleLoader()
        inflated, surveyed = set(self._survey.inflated), {*self._survey.certain}
        with open_shelf(path) as fetch:
            for index in indices:
                with reporting_damage(f"trace {index} of {path}", Exception):
                    stored = fetch(str(index))
                    if stored is None:
                        raise ValueError("it is missing")
                    source = loader.loads(stored)
                    if rare := {name for name, _ in doubtful_variables(source)} - surveyed:
                        own = WeightSurvey(self._readable(file, range(index, indices.stop)), rare)
                        self._survey.learn(own)
                        inflated |= rare & own.inflated
                        surveyed |= rare
                    trace = self._convert(source, inflated)
                yield trace, (file.origin, index, None)

    def _convert(self, source: Any, inflated: Collection[str]) -> Trace:
        """Converts one of pyprob's traces. `inflated` names its inflated, uncontrolled choices."""
        try:
            variables, weight = convert(source, False, self._drop_tags, inflated)
            result = convert_result(source, self._drop_tags)
        except UnstorableTagError as error:
            raise UnstorableError(
                f"{error}. To import without it, add --drop-tag {shlex.quote(error.args[1])} "
                "(in Python, drop_tags)"
            ) from None
        if self._unnamed_weights != "drop" and (unnamed := unnamed_weight(source)):
            if self._unnamed_weights is None:
                raise UnstorableError(
                    "part of its weight belongs to variables that pruning removed, since they had "
                    "no name or shared one. If those were factors or inflated choices, add "
                    "--unnamed-weights keep (in Python, unnamed_weights). If they were "
                    "observations, add --unnamed-weights drop. If they were both, generate the "
                    "traces again with tracestore.save_dataset"
                )
            weight += unnamed
        # pyprob's weight includes the likelihood, which can't be derived later.
        own_weight = struct.pack("<d", float(plain(source.log_importance_weight)))
        variables.append(from_bytes(_WEIGHT_SITE, own_weight, b"", b""))
        return Trace(variables + result, weight)


def _require_new(sample: Sequence[tuple[Trace, int]], source: Path, destination: Path) -> None:
    """Raises if the destination already has some of a source's traces under other ids.

    pyprob's traces have no ids, so a sorted copy can be recognized only by its values. `sample`
    holds traces of the source, each with the origin of its id.
    """
    origins = {_key(trace): origin for trace, origin in sample if _cannot_recur(trace)}
    weights, found = {trace[WEIGHT_TAG] for trace, _ in sample}, []
    with suppress(TraceStoreError):  # The import may be about to finish or restore the dataset.
        if origins and WEIGHT_TAG in (held := OfflineDataset(destination)).addresses:
            found = list(held.filter(where={WEIGHT_TAG: lambda weight: float(weight) in weights}))
    for trace in found:
        origin = origins.get(_key(trace))
        if origin is not None and not str(trace.id).startswith(f"{origin:016x}"):
            raise JobConflictError(
                f"{destination} already holds traces of {source} from other files, so one of them "
                "is a sorted copy of the other, or pyprob made both with one seed. Import only "
                "one of the two, or import into another folder"
            )


def _key(trace: Trace) -> tuple[object, ...]:
    return trace.variables_controlled, trace[WEIGHT_TAG]


def _cannot_recur(trace: Trace) -> bool:
    """Returns whether a trace has enough non-integer values that no other run would repeat it."""
    values = (each.value for each in trace.variables if each.kind in ("controlled", "observed"))
    floats = (each for each in values if torch.is_tensor(each) and each.is_floating_point())
    return sum(int((each != each.round()).sum()) for each in floats) >= 2
