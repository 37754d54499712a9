"""Which members or arrays of a foreign source are kept, under what name, and as what."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tracestore.messages import quoted


@dataclass(frozen=True)
class FieldSelection:
    """Which fields to import, under which names, and which of them are latents.

    Its methods take all the spellings of one field, such as `x.npy` and `x`.
    """

    select: frozenset[str]
    rename: dict[str, str]
    latents: frozenset[str]

    @classmethod
    def of(
        cls, select: str | Iterable[str], rename: Mapping[str, str], latents: str | Iterable[str]
    ) -> FieldSelection:
        if not isinstance(rename, Mapping):
            raise TypeError(f"rename must be a dict from old names to new, not {rename!r}")
        names("rename", [*rename, *rename.values()])
        return cls(names("select", select), dict(rename), names("latents", latents))

    def to_json(self) -> dict[str, Any]:
        return {
            "select": sorted(self.select),
            "rename": self.rename,
            "latents": sorted(self.latents),
        }

    def keeps(self, *spellings: str) -> bool:
        return not self.select or self._among(self.select, spellings)

    def is_latent(self, *spellings: str) -> bool:
        return self._among(self.latents, spellings)

    def name(self, *spellings: str) -> str:
        """The new name, or else the last spelling."""
        return next((self.rename[s] for s in spellings if s in self.rename), spellings[-1])

    def unmatched(self, kept: Collection[str]) -> list[tuple[str, str]]:
        """The options that name none of these spellings, each with the name that it gives."""
        known = {*kept, *(new for old, new in self.rename.items() if old in kept)}
        return [
            (option, name)
            for option, given in self.to_json().items()
            for name in given
            if name not in (kept if option == "rename" else known)
        ]

    def require_matches(self, kept: Collection[str], present: Collection[str], where: str) -> None:
        for option, name in self.unmatched(kept):
            if name in present:
                raise ValueError(f"{option} names {name!r}, which select leaves out")
            raise ValueError(f"{option} names {name!r}, but {where} only {quoted(present)}")

    def _among(self, given: frozenset[str], spellings: tuple[str, ...]) -> bool:
        return not given.isdisjoint(spellings) or self.name(*spellings) in given


def names(option: str, given: str | Iterable[str]) -> frozenset[str]:
    every = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in every:
        if not isinstance(name, str):
            raise TypeError(f"{option} takes names, not {name!r}")
        if not name:
            raise ValueError(f"{option} has an empty name")
    return frozenset(every)
