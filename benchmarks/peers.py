"""The other stores, each laid out as its best user would: sorted by structure, numbers only.

A peer turns a list of indices into *pieces*: for some traces, their structure numbers, the offsets
and values of their latents, and their observations. Pieces are plain arrays, which cross from a
worker cheaply, and `tensors` makes per-structure tensors of them, without a copy where it can.
"""

import math
import operator
import pickle
import tarfile
import warnings
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import BATCH_SIZE

# Arrow's buffers are read-only. Its users take them as they are, and so it isn't charged a copy.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class Piece(NamedTuple):
    structures: np.ndarray
    offsets: np.ndarray
    latents: np.ndarray
    observations: list


def tensors(pieces):
    """For each structure, its latents and then its observations."""
    groups = {}
    for structures, offsets, latents, observations in pieces:
        ids, ends = structures.tolist(), offsets.tolist()
        start, count = 0, len(ids)
        stops = [count] if ids[0] == ids[-1] and ids.count(ids[0]) == count else _stops(ids)
        for stop in stops:
            arrays = [latents[ends[start] : ends[stop]].reshape(stop - start, -1)]
            for each in observations:
                arrays.append(each[start:stop])
            if earlier := groups.get(ids[start]):
                arrays = [np.concatenate(pair) for pair in zip(earlier, arrays)]
            groups[ids[start]] = arrays
            start = stop
    return [list(map(torch.from_numpy, arrays)) for arrays in groups.values()]


def split_tensors(pieces):
    """The same by tracestore's own trick: one call of torch for all neighbours of one width."""
    groups = {}
    for structures, offsets, latents, observations in pieces:
        ids, ends = structures.tolist(), offsets.tolist()
        edges = [0, *_stops(ids)]
        counts = list(map(operator.sub, edges[1:], edges))
        widths, matrices = [ends[row + 1] - ends[row] for row in edges[:-1]], []
        for a, b in pairwise([0, *_stops(widths)]):
            matrix = latents[ends[edges[a]] : ends[edges[b]]].reshape(-1, widths[a])
            matrices += torch.from_numpy(matrix).unsafe_split_with_sizes(counts[a:b])
        others = [torch.from_numpy(each).unsafe_split_with_sizes(counts) for each in observations]
        own = dict(zip(map(ids.__getitem__, edges[:-1]), zip(matrices, *others)))
        for structure in own.keys() & groups.keys():
            own[structure] = tuple(map(torch.cat, zip(groups[structure], own[structure])))
        groups.update(own)
    return list(groups.values())


def _stops(ids):
    return [at for at in range(1, len(ids)) if ids[at] != ids[at - 1]] + [len(ids)]


def stretches(indices):
    """Consecutive indices as (start, stop)."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return [(indices[0], indices[-1] + 1)]
    cuts = [0, *(at for at in range(1, len(indices)) if indices[at] != indices[at - 1] + 1)]
    return [(indices[a], indices[b - 1] + 1) for a, b in pairwise([*cuts, len(indices)])]


def samples(table):
    for row, structure in enumerate(table.structures.tolist()):
        latents = table.latents[table.offsets[row] : table.offsets[row + 1]]
        yield structure, latents, *(each[row] for each in table.observations)


def gathered(rows):
    """One piece from (structure, latents, *observations) for each trace."""
    structures, latents, *observations = zip(*rows)
    offsets = np.cumsum([0, *map(len, latents)])
    stacked = [np.array(each) for each in observations]
    return [Piece(np.array(structures), offsets, np.concatenate(latents), stacked)]


class Peer:
    """Writes the table once. Files are opened on first use, in the process that reads."""

    random_access = True

    def __init__(self, path, table):
        self.path, self.count = path, len(table.structures)
        self.shapes = [each.shape[1:] for each in table.observations]
        self.handle = None
        if not (path / "written").exists():
            path.mkdir(parents=True, exist_ok=True)
            self.write(table)
            (path / "written").touch()

    def close(self):
        self.handle = None


class Copy(Peer):
    """The limit: the same bytes, copied from arrays in memory."""

    def __init__(self, path, table):
        self.path, self.table, self.count = None, table, len(table.structures)

    def fetch(self, indices):
        structures, offsets, latents, observations = self.table
        return [
            Piece(
                structures[a:b],
                offsets[a : b + 1] - offsets[a],
                latents[offsets[a] : offsets[b]].copy(),
                [each[a:b].copy() for each in observations],
            )
            for a, b in stretches(indices)
        ]


def arrow_table(table):
    import pyarrow as pa

    offsets = pa.array(table.offsets.astype(np.int32))
    columns = {
        "structure": table.structures,
        "latents": pa.ListArray.from_arrays(offsets, table.latents),
    }
    for number, each in enumerate(table.observations):
        width = each[0].size
        flat = pa.array(each.reshape(-1))
        columns[f"o{number}"] = (
            pa.FixedSizeListArray.from_arrays(flat, width) if each.ndim > 1 else flat
        )
    return pa.table(columns)


def arrow_piece(columns, shapes, start, stop):
    structures, latents, *observations = columns
    arrays = [
        (each.values if shape else each).to_numpy().reshape(-1, *shape)[start:stop]
        for each, shape in zip(observations, shapes)
    ]
    offsets = latents.offsets.to_numpy()[start : stop + 1]
    return Piece(structures.to_numpy()[start:stop], offsets, latents.values.to_numpy(), arrays)


class Arrow(Peer):
    """IPC with lz4, memory-mapped, in record batches of the training batch's size."""

    def write(self, table):
        import pyarrow as pa

        data, options = arrow_table(table), pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_file(self.path / "data.arrow", data.schema, options=options) as writer:
            writer.write_table(data, max_chunksize=BATCH_SIZE)

    def fetch(self, indices):
        if self.handle is None:
            import pyarrow as pa

            source = pa.memory_map(str(self.path / "data.arrow"))
            self.handle = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        pieces = []
        for start, stop in stretches(indices):
            for number in range(start // BATCH_SIZE, (stop - 1) // BATCH_SIZE + 1):
                base, columns = number * BATCH_SIZE, self.handle.get_batch(number).columns
                pieces.append(arrow_piece(columns, self.shapes, max(start - base, 0), stop - base))
        return pieces


class Lance(Peer):
    def write(self, table):
        import lance

        lance.write_dataset(arrow_table(table), self.path / "data", mode="overwrite")

    def fetch(self, indices):
        if self.handle is None:
            import lance

            self.handle = lance.dataset(self.path / "data")
        batches = self.handle.take(indices).to_batches()
        return [arrow_piece(each.columns, self.shapes, 0, len(each)) for each in batches]


class Lmdb(Peer):
    def write(self, table):
        import lmdb

        with lmdb.open(str(self.path), map_size=1 << 36) as store, store.begin(write=True) as batch:
            for row, sample in enumerate(samples(table)):
                batch.put(row.to_bytes(8, "big"), pickle.dumps(sample, protocol=5), append=True)

    def fetch(self, indices):
        if self.handle is None:
            import lmdb

            self.handle = lmdb.open(str(self.path), readonly=True, lock=False).begin(buffers=True)
        get = self.handle.get
        return gathered([pickle.loads(get(index.to_bytes(8, "big"))) for index in indices])


class LitData(Peer):
    """Read in sequence, as it is meant to be."""

    random_access = False

    def write(self, table):
        from litdata.streaming import Cache

        cache = Cache(str(self.path), chunk_bytes="64MB")
        for row, (structure, *arrays) in enumerate(samples(table)):
            cache[row] = (structure, *(np.array(each).reshape(-1) for each in arrays))
        cache.done()
        cache.merge()

    def batches(self):
        from litdata import StreamingDataset

        rows = StreamingDataset(str(self.path))
        for [piece] in map(gathered, chunked(rows)):
            shaped = [a.reshape(-1, *shape) for a, shape in zip(piece.observations, self.shapes)]
            yield [piece._replace(observations=shaped)]


class WebDataset(Peer):
    """Read in sequence, from eight tar shards. A member costs far more than its bytes, so each
    trace is a single one of raw floats: its structure, its observations and its latents."""

    random_access = False
    shards = 8

    def write(self, table):
        import webdataset

        size = -(-self.count // self.shards)
        pattern, layout = str(self.path / "%d.tar"), {"mtime": 0, "format": tarfile.USTAR_FORMAT}
        with webdataset.ShardWriter(pattern, size, 1e12, verbose=0, **layout) as writer:
            for row, (structure, latents, *observations) in enumerate(samples(table)):
                arrays = (np.float32(structure), *observations, latents)
                writer.write({"__key__": str(row), "bin": b"".join(a.tobytes() for a in arrays)})

    def batches(self):
        import webdataset

        edges = np.cumsum([1, *map(math.prod, self.shapes)]).tolist()
        spans = list(zip(pairwise(edges), self.shapes))

        def decode(sample):
            floats = np.frombuffer(sample["bin"], np.float32)
            observations = [floats[a:b].reshape(shape) for (a, b), shape in spans]
            return int(floats[0]), floats[edges[-1] :], *observations

        shards = sorted(map(str, self.path.glob("*.tar")))
        rows = map(decode, webdataset.WebDataset(shards, shardshuffle=False))
        return map(gathered, chunked(rows))


def chunked(rows):
    chunk = []
    for row in rows:
        chunk.append(row)
        if len(chunk) == BATCH_SIZE:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def table_of(dataset, keys):
    """A sorted dataset's numbers, as one piece."""
    numbers, structures, widths, latents = {}, [], [], []
    for start in range(0, len(dataset), 1024):
        for sub in dataset.__getitems__(range(start, min(start + 1024, len(dataset)))).sub_batches:
            matrix = sub.latents().numpy()
            structures += [numbers.setdefault(sub.structure_hash, len(numbers))] * len(sub)
            widths += [matrix.shape[1]] * len(sub)
            latents.append(matrix.reshape(-1))
    observations = [each.numpy() for each in dataset.stack(keys).values()]
    offsets = np.cumsum([0, *widths])
    return Piece(np.array(structures, np.int32), offsets, np.concatenate(latents), observations)


PEERS = {
    "copy": Copy,
    "Arrow": Arrow,
    "LMDB": Lmdb,
    "Lance": Lance,
    "litdata": LitData,
    "webdataset": WebDataset,
}
