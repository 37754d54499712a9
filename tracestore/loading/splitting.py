"""Dividing a dataset into parts, such that no trace of one part turns up in another.

A trace's *split key* is a 64-bit hash of its id and the seed. Each part has one range of keys.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tracestore.arguments import whole_number
from tracestore.errors import TraceStoreError
from tracestore.loading.duplicates import count_copies
from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import row_digests
from tracestore.storage.manifest.splits import Split, Splits
from tracestore.storage.store import ignoring_damage

_NO_PART = -1
_ROWS_AT_ONCE = 256
#: Minus the log of the chance that damage moves a trace to another part: one in a billion.
_SURPRISE = 9 * math.log(10)


def split(
    source: StoredTraces, fractions: Sequence[float], seed: int, stable: bool
) -> list[StoredTraces]:
    """Returns one part of the traces for each fraction, as `OfflineDataset.split` describes."""
    if np.ndim(fractions) != 1:
        raise TypeError(f"fractions must be a list such as [0.9, 0.1], not {fractions!r}")
    fractions, seed = [float(each) for each in fractions], whole_number("seed", seed, minimum=0)
    if not fractions or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be positive and add up to 1, not {fractions}")
    ends = np.cumsum(fractions[:-1])
    earlier = source.store.snapshots[0].splits.followed_by(source.splits)
    keys, known = _split_keys(source, seed, earlier if stable else Splits())
    labels = np.full(source.count, _NO_PART, np.int32)
    if stable:
        labels[known] = ends.searchsorted(_fractions(keys), side="right")
    else:
        labels[known] = _exact_labels(keys, ends, source.count)
    _warn_of_losses(source, len(keys), int((labels == _NO_PART).sum()), stable)
    call, parts = f"split({fractions}, seed={seed}{'' if stable else ', stable=False'})", []
    for number, span in enumerate(pairwise([0.0, *ends.tolist(), 1.0])):
        part = source.part(source.indices()[labels == number], f"{call}[{number}]")
        parts.append(replace(part, splits=(*source.splits, Split(seed, (span,)))))
    return parts


def places(source: StoredTraces, seed: int) -> np.ndarray:
    """Returns each trace's split key as a number from 0 to 1. A damaged trace gets 1.

    If many traces are copies of others, the keys are hashes of the values and not of the ids, so
    that copies share their place. That takes a scan.
    """
    found = np.ones(source.count)
    if not source.count or count_copies(source) is None:
        keys, known = _split_keys(source, seed, Splits())
        found[known] = _fractions(keys)
        return found
    for start in range(0, source.count, _ROWS_AT_ONCE):
        own = list(range(start, min(start + _ROWS_AT_ONCE, source.count)))
        with ignoring_damage(source.policy.tolerant):
            digests = row_digests(source.read(own, source.store.cache)).astype(np.uint64)
            found[own] = _fractions(_mix(digests ^ np.uint64(seed)))
    return found


def refuse_copies(source: StoredTraces) -> None:
    """Raises if a split would put copies of many traces on both sides."""
    if (found := count_copies(source)) is not None:
        raise TraceStoreError(
            f"{source.store.location} holds identical traces with continuous values: {found[0]:,} "
            f"of the {found[1]:,} that were looked at repeat another. Copies would land in "
            "different parts, and validation would look better than it is. Write the dataset "
            "again without them, or choose the parts yourself with slices or filter"
        )


def hash_ids(ids: np.ndarray, salt: np.ndarray) -> np.ndarray:
    """Returns a uint64 for each of some stored ids. The salt is one uint64, or one for each id."""
    for field in ("origin", "row", "check"):
        salt = _mix(salt ^ ids[field].astype(np.uint64))
    return salt


def _split_keys(source: StoredTraces, seed: int, earlier: Splits) -> tuple[np.ndarray, np.ndarray]:
    """Returns the split keys of the traces whose ids can be read, and a mask of those traces."""
    keys, known = np.empty(source.store.count, np.uint64), np.empty(source.store.count, bool)
    shelves = source.store.key_column(columns.IDENTITY, source.policy.tolerant)
    for start, ids in zip(source.store.starts, shelves):
        own = slice(start, start + len(ids))
        keys[own] = hash_ids(ids, _salts(ids, seed, earlier))
        known[own] = (ids["origin"] | ids["row"] | ids["check"]) != 0
    if source.members is not None:
        keys, known = keys[source.indices()], known[source.indices()]
    return keys[known], known


def _salts(ids: np.ndarray, seed: int, earlier: Splits) -> np.ndarray:
    """Returns a salt for each id, or one for all, which changes with each earlier split of a seed.

    A part has only some of its own seed's keys, so fixed ranges of them wouldn't divide it.
    """

    def salt(splits: tuple[Split, ...]) -> np.uint64:
        repeats = sum(each.seed == seed for each in splits)
        return np.random.SeedSequence(seed).generate_state(repeats + 1, np.uint64)[-1]

    if not earlier.by_origin:
        return np.array([salt(earlier.others)])
    origins, places = np.unique(ids["origin"], return_inverse=True)
    return np.array([salt(earlier.of(origin)) for origin in origins.tolist()])[places]


def _exact_labels(keys: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """Cuts the sorted keys of `count` traces, of which some may be lost, at these fractions.

    How many lost keys lie below a cut isn't known, but Bernstein's inequality bounds it. A trace
    that is on either side of the cut within those bounds goes into no part.
    """
    cuts, lost = np.rint(ends * count), count - len(keys)
    share = np.minimum(cuts / max(count, 1), 1)
    margin = np.sqrt(2 * _SURPRISE * lost * share * (1 - share)) + 2 * _SURPRISE / 3
    margin *= (share > 0) & (share < 1)
    labels = []
    for below in (np.ceil(lost * share + margin), np.floor(lost * share - margin)):
        ranks = np.maximum(cuts - below.clip(0, lost), 0).astype(np.int64)
        ranks = np.sort(ranks[ranks < len(keys)])
        # By value and not by rank, so that two copies of a trace never land on different sides.
        thresholds = np.partition(keys, ranks)[ranks] if len(ranks) else keys[:0]
        labels.append(thresholds.searchsorted(keys, side="right"))
    return np.where(labels[0] == labels[1], labels[0], _NO_PART)


def _warn_of_losses(source: StoredTraces, known: int, left_out: int, stable: bool) -> None:
    advice = "" if stable else "; with stable=True no trace's part depends on the others"
    if lost := source.count - known:
        doubt = f", nor are {left_out - lost:,} whose part depends on them" * (left_out > lost)
        warnings.warn(f"{lost:,} damaged traces are in no part{doubt}{advice}", stacklevel=4)
    elif not stable and (missing := source.store.snapshots[0].missing):
        warnings.warn(
            f"traces are missing, so the parts aren't those of the whole dataset ({missing[0]})"
            + advice,
            stacklevel=4,
        )


def _fractions(keys: np.ndarray) -> np.ndarray:
    """Maps uint64 keys evenly to numbers from 0 to 1."""
    return (keys >> np.uint64(11)) / 2**53


def _mix(bits: np.ndarray) -> np.ndarray:
    """Returns a hash of each uint64, by the finalizer of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
