"""Changes a dataset and makes its checksums right again, as only a forger would."""

import json
import sqlite3
import struct
from contextlib import closing, contextmanager, suppress

import numpy as np
import xxhash
import zstandard

from tests.format.reader import directory, read_table
from tracestore.storage import checksummed_json

RAW, ZSTD, REPEAT = range(3)


def body_of(data):
    return json.loads(data)["body"]


def summaries(folder):
    return [folder / "manifest.json", *sorted(folder.glob("*.done.json"))]


def edit_records(folder, change):
    """Calls `change` on the body of the manifest and of each completion record."""
    for path in summaries(folder):
        body = body_of(path.read_bytes())
        change(body)
        path.write_bytes(checksummed_json.seal(body))


def edit_plans(folder, **changes):
    edit_records(folder, lambda body: [job["plan"].update(changes) for job in body["jobs"]])
    for path in folder.glob("*.plan.json"):
        path.write_bytes(checksummed_json.seal({**body_of(path.read_bytes()), **changes}))


def edit_sites(folder, old, new):
    """Replaces some text in every address dictionary."""
    for path in folder.glob("*.sqlite"):
        with editing(path) as shelf:
            shelf.records["sites"] = shelf.records["sites"].replace(old.encode(), new.encode())
    edit_records(folder, lambda b: b.update(sites=[s.replace(old, new) for s in b["sites"]]))


def execute(path, script):
    """Runs SQL on a shelf, and records its new size."""
    header = read_table(path)["header"]
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    _vouch(path, body_of(header)["count"], header)


class Forgery:
    """
    Attributes:
        records: The index, sites and so on, decompressed.
        frames: Records to store just as they are.
        blocks: The `keys/N` and `data/N` records.
    """

    def __init__(self, path):
        table = read_table(path)
        self.header, self.frames = body_of(table["header"]), {}
        self.records = {key: zstandard.decompress(table[key]) for key in self.header["records"]}
        self.blocks = {key: value for key, value in table.items() if "/" in key}

    def sections(self, key):
        record = self.blocks[key]
        return [(encoding, stride, record[a:b]) for encoding, stride, a, b in directory(record)]

    def set_section(self, column, encoding, stride, data, block=0):
        key, at = (f"keys/{block}", column) if column < 2 else (f"data/{block}", column - 2)
        sections = self.sections(key)
        sections += [(RAW, 0, b"")] * (at + 1 - len(sections))
        sections[at] = encoding, stride, data
        end, entries = 4 + 16 * len(sections), [struct.pack("<I", len(sections))]
        for encoding, stride, data in sections:
            entries.append(struct.pack("<4I", encoding, stride, end, end + len(data)))
            end += len(data)
        self.blocks[key] = b"".join(entries + [data for _, _, data in sections])

    def save(self, path):
        with suppress(ValueError, KeyError):  # The index may be the forged part.
            index = np.frombuffer(self.records["index"], np.uint64).reshape(4, -1).copy()
            for row, kind in ((1, "keys"), (2, "data")):
                for number in range(index.shape[1]):
                    index[row, number] = xxhash.xxh3_64_intdigest(self.blocks[f"{kind}/{number}"])
            self.records["index"] = index.tobytes()
        frames = {key: zstandard.compress(data, 1) for key, data in self.records.items()}
        frames.update(self.frames)
        checksums = {key: xxhash.xxh3_64_hexdigest(frame) for key, frame in frames.items()}
        header = checksummed_json.seal({**self.header, "records": checksums})
        table = {**self.blocks, **frames, "header": header}
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            connection.executemany("REPLACE INTO unnamed VALUES (?, ?)", table.items())
            connection.commit()
        _vouch(path, self.header.get("count"), header)


@contextmanager
def editing(path):
    forgery = Forgery(path)
    yield forgery
    forgery.save(path)


def bomb(size, declared=None):
    """A zstd frame of `size` zero bytes, made without ever holding them."""
    blocks = size // (128 << 10)
    head = b"\x28\xb5\x2f\xfd\xc0\x58" + struct.pack("<Q", size if declared is None else declared)
    return head + b"\x02\x00\x10\x00" * (blocks - 1) + b"\x03\x00\x10\x00"


def _vouch(path, count, header):
    def change(body):
        for job in body["jobs"]:
            for entry in job["shelves"]:
                if path.name == f"{job['plan']['id']}-{entry[0]:05d}.sqlite":
                    entry[1:] = count, path.stat().st_size, xxhash.xxh3_64_hexdigest(header)

    edit_records(path.parent, change)
