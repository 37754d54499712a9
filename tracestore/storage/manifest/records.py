"""What a dataset's folder says about its jobs, and what its files are called."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracestore.errors import CorruptDatasetError, UnstorableError
from tracestore.lazy import cached_property
from tracestore.redaction import without_text
from tracestore.storage.checksummed_json import canonical, digest
from tracestore.storage.manifest.totals import Totals
from tracestore.trace import limits

MANIFEST = "manifest.json"
#: The kinds of job whose traces are those of other jobs, under the same ids.
DERIVED = ("sort", "map")
_JOB = "[0-9a-f]{16}"
_FILE = re.compile(rf"({_JOB})(?:\.(plan|done)\.json|-([0-9]{{5,9}})\.sqlite)")
_MOST_PARTS = 10**7
_KEPT_BY_A_SORT = (
    *("model", "seed", "tags", "proposal", "prior_inflation", "vectorize"),
    *("origin", "arguments", "code", "seeding", "start", "num_traces_per_file", "first"),
)


def plan_name(job: str) -> str:
    """Returns the name of the file that holds a job's plan."""
    return f"{job}.plan.json"


def done_name(job: str) -> str:
    """Returns the name of a job's completion record."""
    return f"{job}.done.json"


def refusal_name(job: str) -> str:
    """Returns the name of the file that says why a job was refused."""
    return f".{job}.refused"


def shelf_name(job: str, part: int) -> str:
    """Returns the file name of one of a job's shelves."""
    return f"{job}-{part:05d}.sqlite"


def parse_name(name: str) -> tuple[str, str | int] | None:
    """Returns the job that a file belongs to, with "plan", "done" or the number of its shelf.
    Returns None for any other file."""
    match = _FILE.fullmatch(name)
    if match is None or (match[3] and name != shelf_name(match[1], int(match[3]))):
        return None
    return match[1], match[2] or int(match[3])


def origin_of(seed: int, model: str) -> int:
    """Returns the number with which the ids of a seed's traces begin."""
    return int(digest([seed, model]), 16)


@dataclass(frozen=True)
class Plan:
    """What a job sets out to do. It is written once, before any shelf of the job.

    Attributes:
        kind: "generate", "write", "import", "sort" or "map".
        sequence: The job's place in the dataset; ties go by id.
        parts: How many shelves there will be; None if that isn't known beforehand.
        options: All that decides the job's traces.
        replaces: Jobs that no longer count once this plan is in the folder.
        history: The records of the job's sources, and then its own. They hold dates, so they
            don't tell plans apart and are kept out of shelves.
    """

    id: str
    kind: str
    sequence: int
    parts: int | None
    options: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    replaces: tuple[str, ...] = ()
    history: tuple[dict[str, Any], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        limits.check_nesting("a job's options", self.options)
        limits.check_nesting("metadata", self.metadata)
        limits.check_nesting("a job's history", list(self.history))

    @property
    def is_derived(self) -> bool:
        """Whether the job's traces are those of other jobs, under the same ids."""
        return self.kind in DERIVED

    @property
    def is_mapped(self) -> bool:
        """Whether a map has changed any of the job's traces."""
        return self.kind == "map" or self.options.get("mapped") is True

    @property
    def mark(self) -> str:
        """A digest that is equal for jobs with the same traces. The id alone doesn't tell two
        models apart."""
        return digest([self.id, self.options.get("model")])

    @property
    def merged(self) -> list[str]:
        """The marks of the jobs whose traces a sort or a map holds."""
        return self.listed("merged")

    @property
    def shown(self) -> dict[str, Any]:
        """The options as they may be shown or copied, without a sort's `sources`. An older plan
        has its model's text arguments in full, and no `origin`."""
        match self.options:
            case {"model": str(model), "seed": int(seed)} if "origin" not in self.options:
                origin = f"{origin_of(seed, model):016x}"
                return {**self.options, "model": without_text(model), "origin": origin}
            case {"jobs": list()}:
                return {name: value for name, value in self.options.items() if name != "jobs"}
        return self.options

    def sources(self, location: str) -> list[Plan]:
        """Returns the plans of the jobs that first wrote this job's traces. That is this plan
        itself, unless it is a sort or a map, which lists its sources as `as_source` describes them.
        """
        try:
            listed = [Plan.from_json(json.loads(text), location) for text in self.listed("jobs")]
        except (ValueError, RecursionError):
            raise CorruptDatasetError(f"{location} holds a malformed plan") from None
        return listed or [self]

    def as_source(self) -> str:
        """Returns what a sort or a map keeps of this plan, as JSON text. Being text, it adds no
        level of nesting to the metadata."""
        options = {key: value for key, value in self.shown.items() if key in _KEPT_BY_A_SORT}
        kept = replace(self, options=options, replaces=(), history=())
        return json.dumps(kept.to_json(), separators=(",", ":"))

    @property
    def starts(self) -> list[str]:
        """A digest of the first id in each part of an import. An empty part has empty text."""
        starts = self.listed("starts")
        return starts if len(starts) == self.parts else []

    def listed(self, option: str) -> list[str]:
        """Returns an option that is a list of texts, or an empty list if it is absent or
        malformed."""
        items = self.options.get(option)
        return list(map(str, items)) if isinstance(items, list) else []

    def to_json(self) -> dict[str, Any]:
        raw = {**vars(self), "replaces": list(self.replaces), "history": list(self.history)}
        return {key: value for key, value in raw.items() if value or key != "history"}

    @classmethod
    def from_json(cls, raw: Any, location: str) -> Plan:
        match raw:
            case {
                "id": str(job),
                "kind": str(kind),
                "sequence": int(sequence),
                "parts": int() | None as parts,
                "options": dict(options),
                "metadata": dict(metadata),
                "replaces": list(replaces),
            } if 0 <= (parts or 0) <= _MOST_PARTS and all(map(_is_job, [job, *replaces])):
                try:
                    if job not in replaces:
                        rest = options, metadata, tuple(replaces), _history(raw.get("history"))
                        return cls(job, kind, sequence, parts, *rest)
                except UnstorableError as error:
                    raise CorruptDatasetError(f"{location}: {error}") from None
        raise CorruptDatasetError(f"{location} holds a malformed plan")


@dataclass(frozen=True)
class Failure:
    """A run of the model that failed and was drawn again, which changes the prior."""

    seed: int
    trace: int
    attempt: int
    error: str

    @classmethod
    def from_json(cls, raw: Any, location: str) -> Failure:
        match raw:
            case {"seed": int(seed), "trace": int(trace), "attempt": int(n), "error": str(error)}:
                return cls(seed, trace, n, error)
        raise CorruptDatasetError(f"{location} holds a malformed record of a failed run")


@dataclass(frozen=True)
class ShelfEntry:
    """A published shelf. The checksum is its header's, which covers all the rest of it.

    Its name is derived and never stored, so no record can point outside the folder.
    """

    job: str
    part: int
    count: int
    size: int
    checksum: str

    @property
    def name(self) -> str:
        return shelf_name(self.job, self.part)


@dataclass(frozen=True)
class Job:
    """A plan with the shelves that it finished with, or with None while it is unfinished.

    Attributes:
        cut_short: The plan doesn't say how many shelves there are, and some may be missing.
        totals: None if they weren't counted. They follow from the shelves, and a writer that
            doesn't know them drops them from the manifest, so they don't tell jobs apart.
    """

    plan: Plan
    shelves: tuple[ShelfEntry, ...] | None = None
    failures: tuple[Failure, ...] = ()
    cut_short: bool = False
    totals: Totals | None = field(default=None, compare=False)

    @property
    def count(self) -> int:
        return sum(entry.count for entry in self.shelves or ())

    @cached_property
    def texts(self) -> tuple[bytes, bytes]:
        """The job's JSON in a manifest: as it is written, and as the checksum covers it."""
        raw = self.plan.to_json() if self.shelves is None else self.to_json()
        return json.dumps(raw, separators=(",", ":")).encode(), canonical(raw)

    @cached_property
    def first(self) -> str | None:
        """The digest of a writer's first trace; None if its plan is too old to say, and empty text
        for other jobs."""
        first = self.plan.options.get("first") if self.plan.kind == "write" else ""
        return first if first is None or re.fullmatch("[0-9a-f]{24}", str(first)) else ""

    def losses(self) -> Iterator[str]:
        """Yields a message for each set of traces that the job was finished without. A loss may
        bias the dataset, so a sort passes it on."""
        if (lack := (self.plan.parts or 0) - len(self.shelves or ())) > 0:
            yield f"the job {self.plan.id} was taken without {lack} of {self.plan.parts} shelves"
        elif self.cut_short:
            yield f"the job {self.plan.id} was taken as it stood; its writer may have had more"
        yield from self.plan.listed("losses")

    def to_json(self) -> dict[str, Any]:
        assert self.shelves is not None
        return {
            "plan": self.plan.to_json(),
            "shelves": [[s.part, s.count, s.size, s.checksum] for s in self.shelves],
            "failures": [vars(failure) for failure in self.failures],
            **({"cut_short": True} if self.cut_short else {}),
            **({"totals": self.totals.to_json()} if self.totals else {}),
        }

    @classmethod
    def from_json(cls, raw: Any, location: str) -> Job:
        match raw:
            case {"plan": raw_plan, "shelves": list(shelves), "failures": list(failures)}:
                plan = Plan.from_json(raw_plan, location)
                entries = tuple(_entry(plan.id, shelf, location) for shelf in shelves)
                if all(a.part < b.part for a, b in itertools.pairwise(entries)):
                    skipped = tuple(Failure.from_json(f, location) for f in failures)
                    totals = Totals.from_json(raw.get("totals"), sum(e.count for e in entries))
                    return cls(plan, entries, skipped, raw.get("cut_short") is True, totals)
        raise CorruptDatasetError(f"{location} holds a malformed job")


def summary_to_json(jobs: Sequence[Job], sites: Iterable[bytes]) -> dict[str, Any]:
    """Returns the JSON of some jobs and their sites. A completion record is the summary of one job,
    and the manifest is the summary of all."""
    unfinished = [job.plan.to_json() for job in jobs if job.shelves is None]
    return {
        "jobs": [job.to_json() for job in jobs if job.shelves is not None],
        "sites": sorted(map(bytes.decode, sites)),
        **({"unfinished": unfinished} if unfinished else {}),
    }


def summary_from_json(raw: Any, location: str) -> tuple[list[Job], list[bytes]]:
    """Returns the jobs in a summary, the finished ones first, and the sites."""
    match raw:
        case {"jobs": list(done), "sites": list(sites)}:
            lines, begun = _lines(sites), raw.get("unfinished", [])
            if lines is not None and isinstance(begun, list):
                jobs = [Job.from_json(job, location) for job in done]
                jobs += (Job(Plan.from_json(plan, location)) for plan in begun)
                return jobs, lines
    raise CorruptDatasetError(f"{location} is malformed")


def is_plausible(count: int, size: int) -> bool:
    """Returns whether a shelf of `size` bytes could hold `count` traces."""
    return 0 <= count <= min(limits.SHELF_TRACES, limits.TRACES_PER_BYTE * size) and size < 2**63


def _entry(job: str, raw: Any, location: str) -> ShelfEntry:
    match raw:
        case [int(part), int(count), int(size), str(checksum)] if (
            0 <= part <= _MOST_PARTS and is_plausible(count, size) and _is_job(checksum)
        ):
            return ShelfEntry(job, part, count, size, checksum)
    raise CorruptDatasetError(f"{location} lists a malformed shelf")


def _history(raw: Any) -> tuple[dict[str, Any], ...]:
    """Returns a plan's history. No trace depends on it, so a malformed one counts as empty."""
    sound = isinstance(raw, list) and all(isinstance(each, dict) and "kind" in each for each in raw)
    return tuple(raw) if sound else ()


def _is_job(text: Any) -> bool:
    return isinstance(text, str) and re.fullmatch(_JOB, text) is not None


def _lines(texts: list[Any]) -> list[bytes] | None:
    """Returns some texts as bytes, or None unless each is one line of ASCII."""
    try:
        lines = "\n".join(texts).encode("ascii").split(b"\n") if texts else []
    except (TypeError, UnicodeError):
        return None
    return lines if len(lines) == len(texts) else None
