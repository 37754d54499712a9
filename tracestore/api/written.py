"""Opens what a job has just written."""

from __future__ import annotations

from tracestore.loading.dataset import OfflineDataset, open_snapshot
from tracestore.storage.fs.folder import LocalFolder, Location
from tracestore.storage.manifest.snapshot import take_snapshot


def written_dataset(path: Location, finished: bool = True) -> OfflineDataset:
    snapshot = take_snapshot(
        LocalFolder(path), allow_incomplete=not finished, own_job_finished=True
    )
    return open_snapshot(snapshot)
