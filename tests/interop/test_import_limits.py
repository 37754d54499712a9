"""Lines and tables past a limit are refused at once, in little memory."""

import bz2
import gzip
import io
import lzma
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import zarr
import zstandard

import tracestore as ts
from tests.storage.harm import in_child
from tracestore.trace import limits

LINE_BYTES, PIECE = 4 << 30, b"1" * (4 << 20)
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": zstandard.compress,
}


def refused(path, message, **options):
    destination = path.parent / "dataset"
    with pytest.raises(ts.TraceStoreError, match=message):
        in_child(lambda: ts.import_dataset(path, destination, **options), 1 << 30, seconds=30)
    assert not list(destination.glob("*.sqlite"))


@pytest.mark.parametrize("start", [b"", b"# ", b'a,b\n1,"', b"a,b\n" + b"1,2\n" * 1000])
def test_a_line_of_4_gb(tmp_path, start):
    with open(tmp_path / "t.csv", "wb") as file:
        file.write(start + PIECE)
        file.truncate(LINE_BYTES)  # The rest takes no room on the disk.
    refused(tmp_path / "t.csv", r"line \d+ has over 16,000,000 characters")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_line_of_4_gb(tmp_path, suffix):
    path = tmp_path / f"t.txt.{suffix}"
    path.write_bytes(COMPRESSORS[suffix](PIECE) * (LINE_BYTES // len(PIECE)))
    refused(path, "line 1 has over 16,000,000 characters")


@pytest.mark.parametrize("name", ["0.txt", "0.json"])
def test_a_member_of_4_gb_in_a_shard(tmp_path, name):
    member = tarfile.TarInfo(name)
    member.size = LINE_BYTES
    with gzip.open(tmp_path / "t.tar.gz", "wb") as file:
        file.write(member.tobuf())
    with open(tmp_path / "t.tar.gz", "ab") as file:
        file.write(gzip.compress(PIECE) * (LINE_BYTES // len(PIECE)))
    refused(tmp_path / "t.tar.gz", "the size in bytes of the sample .* past the limit")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("separator", ",\t ")
def test_a_text_table_of_a_million_columns(tmp_path, separator, header):
    (tmp_path / "t.txt").write_text((separator.join("1" * 1_000_000) + "\n") * 2)
    refused(tmp_path / "t.txt", "line 1 has over 500,000 cells", header=header)


def test_a_parquet_file_of_a_million_columns(tmp_path):
    """Writing one takes gigabytes, so this is only the start of its footer: the version, and a
    list of 1,000,001 items for its schema."""
    footer = bytes.fromhex("1502 19fc c1843d") + bytes(1_000_001)
    size = len(footer).to_bytes(4, "little")
    (tmp_path / "t.parquet").write_bytes(b"PAR1" + footer + size + b"PAR1")
    refused(tmp_path / "t.parquet", "past the limit of 500,000 columns")


def save_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)


def save_shard(path, columns):
    np.savez(arrays := io.BytesIO(), **columns)
    member = tarfile.TarInfo("0.npz")
    member.size = arrays.tell()
    with tarfile.open(path, "w") as shard:
        shard.addfile(member, io.BytesIO(arrays.getvalue()))


WRITERS = {
    "parquet": lambda path, columns: pyarrow.parquet.write_table(pa.table(columns), path),
    "npz": lambda path, columns: np.savez(path, **columns),
    "npy": lambda path, columns: np.save(path, np.zeros(3, [(name, "f8") for name in columns])),
    "pt": lambda path, columns: torch.save({n: torch.tensor(c) for n, c in columns.items()}, path),
    "h5": save_hdf5,
    "zarr": lambda path, columns: zarr.save_group(path, **columns),
    "tar": save_shard,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_has_the_limit_on_columns(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"t.{suffix}"
    WRITERS[suffix](path, {name: np.arange(3.0) for name in "abcd"})
    monkeypatch.setattr(limits, "COLUMNS", 3)
    refused(path, "over 3 columns or arrays")
    monkeypatch.setattr(limits, "COLUMNS", 4)
    assert {*"abcd"} <= {*ts.import_dataset(path, tmp_path / "whole").addresses}
