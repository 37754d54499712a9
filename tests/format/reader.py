"""A reader of version 1, written from docs/format.md. It must never import tracestore."""

import json
import math
import sqlite3
import struct

import numpy as np
import xxhash
import zstandard

RAGGED = 0xFFFFFFFF


def read_dataset(folder):
    """Every trace in the dataset's order, as a dict of JSON values with arrays in hex."""
    for job in unseal((folder / "manifest.json").read_bytes())["jobs"]:
        for part, count, size, checksum in job["shelves"]:
            path = folder / f"{job['plan']['id']}-{part:05d}.sqlite"
            assert path.stat().st_size == size
            yield from read_shelf(path, [job["plan"]["id"], part, count], checksum)


def unseal(data):
    envelope = json.loads(data)
    text = json.dumps(envelope["body"], sort_keys=True, separators=(",", ":"))
    assert envelope["format"] == 1
    assert envelope["checksum"] == xxhash.xxh3_64_hexdigest(text.encode())
    return envelope["body"]


def read_table(path):
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)
    assert connection.execute("PRAGMA application_id").fetchone() == (0x54725374,)
    assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    table = dict(connection.execute("SELECT key, value FROM unnamed"))
    connection.close()
    return table


def read_shelf(path, identity, checksum):
    table = read_table(path)
    assert xxhash.xxh3_64_hexdigest(table["header"]) == checksum
    header = unseal(table["header"])
    assert [header["job"], header["part"], header["count"]] == identity
    records = {}
    for key, expected in header["records"].items():
        assert xxhash.xxh3_64_hexdigest(table[key]) == expected
        records[key] = zstandard.decompress(table[key])
    sites = [json.loads(line) for line in records["sites"].splitlines()]
    traces = []
    index = np.frombuffer(records["index"], "<u8").reshape(4, -1).T.tolist()
    for number, (end, keys_checksum, data_checksum, size) in enumerate(index):
        keys, data = table[f"keys/{number}"], table[f"data/{number}"]
        assert xxhash.xxh3_64_intdigest(keys) == keys_checksum
        assert xxhash.xxh3_64_intdigest(data) == data_checksum
        count = end - len(traces)
        rows = list(zip(*read_sections(keys, count), *read_sections(data, count)))
        assert sum(len(cell) for row in rows for cell in row) == size
        fence = records["fences"][112 * number : 112 * number + 112]
        assert fence == b"".join(rows[0][:2] + rows[-1][:2])
        traces += [read_trace(row, sites) for row in rows]
    if "order" in records:
        return [traces[row] for row in np.frombuffer(records["order"], "<u4")]
    return traces


def directory(record):
    [sections] = struct.unpack_from("<I", record)
    return list(struct.iter_unpack("<4I", record[4 : 4 + 16 * sections]))


def read_sections(record, count):
    """For each section, the cell of each row."""
    for encoding, stride, start, end in directory(record):
        data = record[start:end]
        assert encoding in (0, 1, 2)
        if encoding:
            data = zstandard.decompress(data) if encoding == 1 else data * count
        if stride == RAGGED:
            offsets, data = struct.unpack_from(f"<{count + 1}I", data), data[4 * count + 4 :]
        else:
            offsets = [stride * row for row in range(count + 1)]
        assert offsets[-1] == len(data)
        yield [data[offsets[row] : offsets[row + 1]] for row in range(count)]


def read_trace(row, dictionary):
    cells = dict(enumerate(row))

    def take(column, size):
        cell = cells.get(column, b"")
        assert len(cell) >= size
        cells[column] = cell[size:]
        return cell[:size]

    def rest(column):
        return cells.pop(column, b"")

    length, digest, width, observations = struct.unpack(">I16sI8s", rest(0))
    origin, number, check = struct.unpack(">QQQ", rest(1))
    [weight] = struct.unpack("<d", rest(2))
    sites = [dictionary[site] for site in np.frombuffer(rest(3), "<u4")]
    variables, latents, slot = [], b"", 0
    for address, name, kind, form, distribution, notes in sites:
        if kind == "controlled":
            floats = take(4, 4 * math.prod(form[2]) * (2 if "complex" in form[1] else 1))
            value = floats if form[1] == "float32" else take(5, size_of(form))
            latents += floats
        elif kind == "observed" and size_of(form) >= 2048:
            value = expand(rest(9 + 2 * slot), rest(10 + 2 * slot))
            slot += 1
        elif kind == "observed":
            value = take(6, size_of(form))
        elif form == ["json"]:
            value = take(8, cells[8].index(b"\n") + 1)[:-1]
        else:
            value = take(7, size_of(form))
        parameters = take(5 if kind == "controlled" else 7, size_of(distribution))
        noted = take(7, sum(size_of(note) for _, note in notes))
        variables.append(
            [
                [address, address if name is True else name, kind, form, distribution, notes],
                value.decode() if form == ["json"] else value.hex(),
                parameters.hex(),
                noted.hex(),
            ]
        )
    assert not any(cells.values())
    choices = [[s[0], s[3], s[4]] for s in sites if s[2] == "controlled"]
    observed = [[s[0], s[3], None] for s in sites if s[2] == "observed"]
    assert (length, 4 * width) == (len(choices), len(latents))
    assert digest == xxhash.xxh3_128_digest(signatures(choices))
    assert observations == xxhash.xxh3_64_digest(signatures(observed))
    return {
        "id": f"{origin:016x}-{number}-{check:x}",
        "structure": digest.hex(),
        "weight": weight,
        "latents": latents.hex(),
        "variables": variables,
    }


def signatures(items):
    return "".join(json.dumps(item, separators=(",", ":")) + "\n" for item in items).encode()


def size_of(form):
    if form is None or form[0] in ("json", "constant", "opaque"):
        return 0
    if form[0] == "list":
        return sum(map(size_of, form[1:]))
    if form[0] == "family":
        return sum(size_of(field) for _, field in form[2])
    return (2 if form[1] == "bfloat16" else np.dtype(form[1]).itemsize) * math.prod(form[2])


def expand(words, gaps):
    if not gaps:
        return words
    places = np.cumsum(np.frombuffer(gaps, "<u2"), dtype=np.int64) - 1
    value = np.zeros(places[-1] + 1, "<u4")
    value[places] = np.frombuffer(words, "<u4")
    return value.tobytes()
