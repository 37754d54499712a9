import errno

import pytest

from tracestore.damage import reporting_damage
from tracestore.errors import CorruptDatasetError, IncompleteDatasetError, UnstorableError


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (EOFError(), CorruptDatasetError, "a.tar: x.npy: it ends early"),
        (UnstorableError("too large"), UnstorableError, "a.tar: x.npy: too large"),
        (OSError("bad magic"), CorruptDatasetError, r"a.tar: x.npy: it is damaged.*bad magic\)"),
        (OSError(errno.EIO, "I/O error"), OSError, r"\[Errno 5\] I/O error"),
        (IncompleteDatasetError("unfinished"), IncompleteDatasetError, "unfinished"),
    ],
)
def test_only_damage_is_reported_as_damage_and_with_its_place(raised, kind, message):
    outer, inner = reporting_damage("a.tar"), reporting_damage("x.npy", Exception)
    with pytest.raises(kind, match=f"^{message}$"), outer, inner:
        raise raised
