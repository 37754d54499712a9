"""Checks and holds the options of an import: what to keep, under which name, and as what."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tracestore.interop.arrays.text.files import TextOptions
from tracestore.messages import quoted

#: The command-line flags that are spelled differently from their options.
_FLAGS = {
    "latents": "--latent",
    "drop_tags": "--drop-tag",
    "unnamed_weights": "--unnamed-weights",
    "groups": "--group",
    "tags": "--tag",
    "header": "--no-header",
    "skip_rows": "--skip-rows",
}


class ImportOptions:
    """Checks the options of `tracestore.import_dataset`, and groups them by kind of source.

    Attributes:
        fields: The options for both WebDataset shards and arrays.
        groups, tags, shared: The options for arrays only.
        text: The options for text tables.
        split: The option for shards that have an info file.
        drop_tags, unnamed_weights: The options for a pyprob dataset.
    """

    def __init__(
        self,
        *,
        split: str | None = None,
        select: str | Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        latents: str | Iterable[str] = (),
        drop_tags: str | Iterable[str] = (),
        unnamed_weights: str | None = None,
        groups: Mapping[str, str | Iterable[str]] | None = None,
        tags: str | Iterable[str] = (),
        shared: str | Iterable[str] = (),
        **text_options: Any,
    ) -> None:
        if unnamed_weights not in (None, "keep", "drop"):
            raise ValueError(f"unnamed_weights must be 'keep' or 'drop', not {unnamed_weights!r}")
        self.fields = FieldSelection(
            _names("select", select), _new_names(rename or {}), _names("latents", latents)
        )
        self.groups = _groups(groups or {})
        self.tags, self.shared = _names("tags", tags), _names("shared", shared)
        self.text, self.split = TextOptions(**text_options), split
        self.drop_tags, self.unnamed_weights = _names("drop_tags", drop_tags), unnamed_weights

    def allow_only(self, source: str, *allowed: str) -> None:
        """Raises ValueError if an option was given that doesn't apply to this kind of source."""
        given = {
            "split": self.split is not None,
            "drop_tags": self.drop_tags,
            **self.fields.to_json(),
            **self.for_arrays(),
            **dict.fromkeys(self.text.to_json(), True),
            "unnamed_weights": self.unnamed_weights,
        }
        for option, value in given.items():
            if value and option not in allowed:
                flag = _FLAGS.get(option, f"--{option}")
                raise ValueError(f"{option} ({flag}) doesn't apply to {source}")

    def for_arrays(self) -> dict[str, Any]:
        """Returns the options that only arrays take, if they were given, as a plan stores them."""
        own = {"groups": self.groups, "tags": sorted(self.tags), "shared": sorted(self.shared)}
        return {option: value for option, value in own.items() if value}

    def is_tag(self, name: str) -> bool:
        """Returns whether `tags` has an array's old or new name."""
        return not self.tags.isdisjoint((name, self.fields.name(name)))

    def is_shared(self, name: str) -> bool:
        """Returns whether `shared` has an array's old or new name."""
        return not self.shared.isdisjoint((name, self.fields.name(name)))

    def mentions(self, name: str) -> bool:
        """Returns whether an option names the array, so that the user has seen what it is."""
        fields = self.fields
        given = {*fields.select, *fields.rename, *fields.latents, *self.tags, *self.shared}
        return name in given


@dataclass(frozen=True)
class FieldSelection:
    """Says which fields to import, under which names, and which of them are latents.

    A field is an array of a file, or a member of a WebDataset sample. The methods take all the
    spellings by which the user may name one field, such as `x.npy` and `x`.
    """

    select: frozenset[str]
    rename: dict[str, str]
    latents: frozenset[str]

    def to_json(self) -> dict[str, Any]:
        """Returns the options as a job's plan stores them."""
        return {
            "select": sorted(self.select),
            "rename": self.rename,
            "latents": sorted(self.latents),
        }

    def keeps(self, *spellings: str) -> bool:
        """Returns whether the field with these spellings is imported."""
        return not self.select or self._among(self.select, spellings)

    def is_latent(self, *spellings: str) -> bool:
        """Returns whether the field with these spellings becomes a controlled choice."""
        return self._among(self.latents, spellings)

    def name(self, *spellings: str) -> str:
        """Returns a field's new name from `rename`, or else its last spelling."""
        return next((self.rename[s] for s in spellings if s in self.rename), spellings[-1])

    def unmatched(self, kept: Collection[str]) -> list[tuple[str, str]]:
        """Returns (option, name) for each name in an option that isn't in `kept`."""
        known = {*kept, *(new for old, new in self.rename.items() if old in kept)}
        return [
            (option, name)
            for option, given in self.to_json().items()
            for name in given
            if name not in (kept if option == "rename" else known)
        ]

    def require_matches(self, kept: Collection[str], present: Collection[str], where: str) -> None:
        """Raises ValueError if an option names a field that isn't imported.

        Args:
            kept: The spellings of the imported fields.
            present: The spellings of all the source's fields.
            where: The subject and verb for the message, such as "data.npz has".
        """
        for option, name in self.unmatched(kept):
            if name in present:
                raise ValueError(f"{option} names {name!r}, which select leaves out")
            raise ValueError(f"{option} names {name!r}, but {where} only {quoted(present)}")

    def _among(self, given: frozenset[str], spellings: tuple[str, ...]) -> bool:
        return not given.isdisjoint(spellings) or self.name(*spellings) in given


def _groups(groups: Mapping[str, str | Iterable[str]]) -> dict[str, list[str]]:
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups must be a dict such as {{'theta': 'theta_*'}}, not {groups!r}")
    lists = {name: [own] if isinstance(own, str) else list(own) for name, own in groups.items()}
    _names("groups", itertools.chain(lists, *lists.values()))
    return lists


def _new_names(rename: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a dict from old names to new, not {rename!r}")
    _names("rename", [*rename, *rename.values()])
    return dict(rename)


def _names(option: str, given: str | Iterable[str]) -> frozenset[str]:
    """Returns an option's name or names as a set. Raises unless they are non-empty strings."""
    every = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in every:
        if not isinstance(name, str):
            raise TypeError(f"{option} takes names, not {name!r}")
        if not name:
            raise ValueError(f"{option} has an empty name")
    return frozenset(every)
