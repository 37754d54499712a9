"""The other stores, each laid out as its best user would: sorted by structure, numbers only.

The peers shuffle as tracestore does, with a buffer of the same size. Only litdata uses its own
shuffle, and webdataset's buffer holds one shard. Arrow is memory-mapped, with the quickest of four
record batch sizes. memmap uses `take`. LMDB, Lance, litdata and webdataset fetch row by row, and
hold at most 20,000 rows.

A peer yields each batch as *pieces*: for some traces, their structure numbers, the offsets
and values of their latents, and their observations. Pieces are plain arrays, which cross from a
worker cheaply, and `tensors` makes per-structure tensors of them, without a copy where it can.
"""

import math
import operator
import pickle
import tarfile
import warnings
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch

# Arrow's buffers are read-only. Its users take them as they are, and so it isn't charged a copy.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")

#: As tracestore's default order has them.
BUFFER_BYTES, STRETCHES = 64_000_000, 4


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


def table_tensors(pieces):
    """For a table, which has a single structure."""
    [(_, offsets, latents, observations)] = pieces
    theta = latents[offsets[0] : offsets[-1]].reshape(len(offsets) - 1, -1)
    return [[torch.from_numpy(theta), *map(torch.from_numpy, observations)]]


def take(table, rows):
    """A copy of some rows of a piece."""
    structures, offsets, latents, observations = table
    chosen = [
        np.array([each[row] for row in rows.tolist()])
        if isinstance(each, list)
        else each.take(rows, axis=0)
        for each in observations
    ]
    if structures[0] == structures[-1]:
        matrix = latents.reshape(len(structures), -1).take(rows, axis=0)
        return Piece(structures[: len(rows)], offsets[: len(rows) + 1], matrix.reshape(-1), chosen)
    starts = offsets.take(rows)
    sizes = offsets.take(rows + 1) - starts
    edges = np.append(0, sizes.cumsum())
    values = latents.take((starts - edges[:-1]).repeat(sizes) + np.arange(edges[-1]))
    return Piece(structures.take(rows), edges, values, chosen)


def cut(table, start, stop):
    """A view of some rows of a piece."""
    structures, offsets, latents, observations = table
    own = [each[start:stop] for each in observations]
    return Piece(structures[start:stop], offsets[start : stop + 1], latents, own)


def joined(pieces):
    """One piece to take rows from. Large observations stay where they are, as a list of rows."""
    structures, offsets, latents, observations = zip(*pieces)
    edges = np.append(0, np.concatenate(list(map(np.diff, offsets))).cumsum())
    columns = [
        list(chain(*parts)) if parts[0][0].nbytes > 8192 else np.concatenate(parts)
        for parts in zip(*observations)
    ]
    return Piece(np.concatenate(structures), edges, np.concatenate(latents), columns)


def shuffled(structures, batch_size, random):
    """Rows for each batch, mixed as ours are: at random within a structure, and four stretches of
    like structure in a batch. The structures ascend."""
    rows = random.permutation(len(structures))
    if structures[0] != structures[-1]:
        rows, size = rows[structures[rows].argsort(kind="stable")], batch_size // STRETCHES
        windows = random.permutation(len(rows) // size)
        whole = len(windows) // STRETCHES * STRETCHES
        windows[:whole].reshape(-1, STRETCHES).sort(axis=1)
        rows[: len(windows) * size] = rows[: len(windows) * size].reshape(-1, size)[windows].ravel()
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


def samples(table):
    for row, structure in enumerate(table.structures.tolist()):
        latents = table.latents[table.offsets[row] : table.offsets[row + 1]]
        yield structure, latents, *(each[row] for each in table.observations)


def gathered(rows):
    """One piece from (structure, latents, *observations) for each trace."""
    structures, latents, *observations = zip(*sorted(rows, key=operator.itemgetter(0)))
    offsets = np.cumsum([0, *map(len, latents)])
    stacked = [np.array(each) for each in observations]
    return [Piece(np.array(structures), offsets, np.concatenate(latents), stacked)]


class Peer:
    """Writes the table once. Files are opened on first use, in the process that reads.

    Attributes:
        by_row: Whether it fetches each trace by itself, and so reads only some batches in a turn.
    """

    by_row = False

    def __init__(self, path, table, batch_size):
        self.path, self.structures, self.batch_size = path, table.structures, batch_size
        self.count, self.shapes = len(table.structures), [a.shape[1:] for a in table.observations]
        self.handle = None
        if not (path / "written").exists():
            path.mkdir(parents=True, exist_ok=True)
            self.write(table)
            (path / "written").touch()

    def batches(self, part=0, parts=1):
        """An epoch, or one worker's part of it."""
        lists = shuffled(self.structures, self.batch_size, np.random.default_rng())
        return map(self.fetch, islice(lists, part, None, parts))

    def close(self):
        self.handle = None


class Memmap(Peer):
    """Random rows of plain arrays, with no checksums."""

    def write(self, table):
        for number, array in enumerate([*table[:3], *table.observations]):
            np.save(self.path / f"{number}.npy", array)

    def fetch(self, rows):
        if self.handle is None:
            files = sorted(self.path.glob("*.npy"))
            arrays = [np.asarray(np.load(each, mmap_mode="r")) for each in files]
            self.handle = Piece(*arrays[:3], arrays[3:])
        return [take(self.handle, rows)]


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


def arrow_piece(columns, shapes):
    structures, latents, *observations = columns
    arrays = [
        (each.values if shape else each).to_numpy().reshape(-1, *shape)
        for each, shape in zip(observations, shapes)
    ]
    offsets = latents.offsets.to_numpy()
    return Piece(structures.to_numpy(), offsets, latents.values.to_numpy(), arrays)


class Arrow(Peer):
    """A memory-mapped IPC file, in record batches of some rows.

    Args:
        shuffle: Whether random record batches fill a buffer, in which rows are shuffled. Otherwise
            a batch is a run of neighbours, handed over without a copy.
    """

    def __init__(self, path, table, batch_size, rows, compression, shuffle):
        self.rows, self.compression, self.shuffle = rows, compression, shuffle
        size = table.latents.nbytes + sum(each.nbytes for each in table.observations)
        self.buffered = max(BUFFER_BYTES * len(table.structures) // (size * rows), 1)
        super().__init__(path, table, batch_size)

    def write(self, table):
        import pyarrow as pa

        data, options = arrow_table(table), pa.ipc.IpcWriteOptions(compression=self.compression)
        with pa.ipc.new_file(self.path / "data.arrow", data.schema, options=options) as writer:
            writer.write_table(data, max_chunksize=self.rows)

    def record_batch(self, number):
        if self.handle is None:
            import pyarrow as pa

            source = pa.memory_map(str(self.path / "data.arrow"))
            self.handle = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        return arrow_piece(self.handle.get_batch(number).columns, self.shapes)

    def batches(self, part=0, parts=1):
        random, size = np.random.default_rng(), self.batch_size
        records = np.arange(-(-self.count // self.rows))
        shared = len(records) < parts  # Workers then take turns within a record batch.
        numbers = random.permutation(records if shared else records[part::parts])
        groups = -(-len(numbers) // self.buffered) if self.shuffle else len(numbers)
        for group in np.array_split(numbers, groups):
            pieces = [self.record_batch(number) for number in sorted(group.tolist())]
            table = pieces[0] if len(pieces) == 1 else joined(pieces)
            turns = (part, None, parts) if shared else (None,)
            if self.shuffle:
                for rows in islice(shuffled(table.structures, size, random), *turns):
                    yield [take(table, rows)]
            else:
                starts = size * random.permutation(-(-len(table.structures) // size))
                for start in islice(starts.tolist(), *turns):
                    yield [cut(table, start, start + size)]


class Lance(Peer):
    by_row = True

    def write(self, table):
        import lance

        lance.write_dataset(arrow_table(table), self.path / "data", mode="overwrite")

    def fetch(self, rows):
        if self.handle is None:
            import lance

            self.handle = lance.dataset(self.path / "data")
        [batch] = self.handle.take(np.sort(rows)).combine_chunks().to_batches()
        return [arrow_piece(batch.columns, self.shapes)]


class Lmdb(Peer):
    by_row = True

    def write(self, table):
        import lmdb

        with lmdb.open(str(self.path), map_size=1 << 36) as store, store.begin(write=True) as batch:
            for row, sample in enumerate(samples(table)):
                batch.put(row.to_bytes(8, "big"), pickle.dumps(sample, protocol=5), append=True)

    def fetch(self, rows):
        if self.handle is None:
            import lmdb

            self.handle = lmdb.open(str(self.path), readonly=True, lock=False).begin(buffers=True)
        get = self.handle.get
        return gathered([pickle.loads(get(row.to_bytes(8, "big"))) for row in rows.tolist()])


class LitData(Peer):
    """With its own shuffle: chunks in random order, each decoded at once and permuted."""

    def write(self, table):
        from litdata.streaming import Cache

        cache = Cache(str(self.path), chunk_bytes=BUFFER_BYTES)
        for row, (structure, *arrays) in enumerate(samples(table)):
            cache[row] = (structure, *(np.array(each).reshape(-1) for each in arrays))
        cache.done()
        cache.merge()

    def batches(self, part=0, parts=1):
        from litdata import StreamingDataset

        rows = StreamingDataset(
            str(self.path), shuffle=True, item_shuffle_window=0, batch_decode="all"
        )
        for [piece] in map(gathered, chunked(rows, self.batch_size)):
            shaped = [a.reshape(-1, *shape) for a, shape in zip(piece.observations, self.shapes)]
            yield [piece._replace(observations=shaped)]


class WebDataset(Peer):
    """Eight tar shards in random order, through its own shuffle buffer. A member costs far more
    than its bytes, so a trace is a single one of raw floats: structure, observations, latents."""

    by_row = True
    shards = 8

    def write(self, table):
        import webdataset

        size = -(-self.count // self.shards)
        pattern, layout = str(self.path / "%d.tar"), {"mtime": 0, "format": tarfile.USTAR_FORMAT}
        with webdataset.ShardWriter(pattern, size, 1e12, verbose=0, **layout) as writer:
            for row, (structure, latents, *observations) in enumerate(samples(table)):
                arrays = (np.float32(structure), *observations, latents)
                writer.write({"__key__": str(row), "bin": b"".join(a.tobytes() for a in arrays)})

    def batches(self, part=0, parts=1):
        import webdataset

        edges = np.cumsum([1, *map(math.prod, self.shapes)]).tolist()
        spans = list(zip(pairwise(edges), self.shapes))

        def decode(sample):
            floats = np.frombuffer(sample["bin"], np.float32)
            observations = [floats[a:b].reshape(shape) for (a, b), shape in spans]
            return int(floats[0]), floats[edges[-1] :], *observations

        shards = sorted(map(str, self.path.glob("*.tar")))
        buffered = min(BUFFER_BYTES // (4 * edges[-1]), self.count // self.shards)
        rows = webdataset.WebDataset(shards, shardshuffle=self.shards)
        rows = map(decode, rows.shuffle(buffered, initial=buffered))
        return map(gathered, chunked(rows, self.batch_size))


def chunked(rows, size):
    rows = (row for row in rows)  # litdata's iterator starts again whenever it is asked for one.
    return iter(lambda: list(islice(rows, size)), [])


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
