"""Notices that a simulator was compiled again after a network's dataset was made.

The addresses of a C++ simulator hold code offsets, so recompiling it changes them.
"""

from __future__ import annotations

import tracestore as ts
from tracestore.inference import v1
from tracestore.inference.network.addresses import OFFSET, split_address
from tracestore.inference.network.core import Core

_WHY = (
    "Addresses hold code offsets, which recompiling changes. Use the build that made the network's "
    "dataset, or generate and train again"
)


def require_same_choices(core: Core | v1.V1Core, runs: ts.Batch) -> None:
    """Raises if a rebuild has moved one of the choices that a network knows."""
    if isinstance(core, Core):
        _require_unmoved([each.address for each in core.blueprint.choices], runs, "controlled")
    else:
        _require_unmoved(list(core.blueprint.addresses), runs, "controlled")


def require_same_build(core: Core | v1.V1Core, runs: ts.Batch) -> None:
    """Raises if a rebuild has moved a choice or an observation. Without weights, nothing would
    correct a network for the change."""
    require_same_choices(core, runs)
    if isinstance(core, Core):
        required = [each.address for each in core.blueprint.observations if each.required]
        _require_unmoved(required, runs, "observed")


def rebuilding_hint(core: Core | v1.V1Core) -> str:
    """Returns what to add to a message about a model whose choices a network doesn't know."""
    has_offsets = any(map(OFFSET.search, core.known_addresses()))
    return f" The simulator may have been rebuilt. {_WHY}" if has_offsets else ""


def _require_unmoved(known: list[str], runs: ts.Batch, kind: str) -> None:
    """A statement has moved if every run makes an unknown one, and no run makes a known one that
    differs only in its offsets. A branch that training never saw isn't in every run."""
    if not any(map(OFFSET.search, known)):
        return
    groups = runs.by_address(kind)
    old = {split_address(address)[0]: address for address in reversed(known)}
    made = {split_address(address)[0] for address in groups}
    gone = {OFFSET.sub("", stem): address for stem, address in old.items() if stem not in made}
    for address, group in groups.items():
        stem = split_address(address)[0]
        if len(group.rows) == len(runs) and stem not in old and OFFSET.sub("", stem) in gone:
            raise ValueError(
                f"the simulator seems to have been rebuilt: it has {address!r} where the network "
                f"knows {gone[OFFSET.sub('', stem)]!r}. {_WHY}"
            )
