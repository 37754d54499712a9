"""States that an earlier release saved go on with the very batches that it would have given."""

import json
from itertools import islice
from pathlib import Path

import pytest

from tests.format.make_orders import CASES, indices, loader

ROOT = Path(__file__).parent / "v1_orders"
SAVED = [json.loads(line) for line in (ROOT / "orders.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_saved_epoch_is_finished_in_its_own_order(number, explicit):
    (kind, name, options, _, world_size), saved = CASES[number], SAVED[number]
    options = {"mix": 4, **options} if explicit else {**options, "mix": None}
    for rank, rest in enumerate(saved["rest"]):
        first, second, fresh = (
            loader(ROOT, kind, name, options, rank, world_size) for _ in range(3)
        )
        first.load_state_dict(json.loads(json.dumps(saved["state"])))
        assert indices(islice(first, 2)) == rest[:2]
        second.load_state_dict(first.state_dict())
        assert indices(second) == rest[2:]
        if "stateful" not in kind:  # The next epoch is in the loader's own order.
            fresh.set_epoch(2)
            assert second.state_dict() == fresh.state_dict()
            assert indices(second) == indices(fresh)
