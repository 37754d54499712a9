"""Decodes other programs' samples: arrays and images become observations, and the rest tags."""

from __future__ import annotations

import gzip
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from tracestore.damage import reporting_damage
from tracestore.errors import UnstorableError
from tracestore.interop import npy
from tracestore.interop.inputs import read_up_to
from tracestore.interop.optional import require
from tracestore.interop.options import FieldSelection
from tracestore.interop.webdataset import native
from tracestore.interop.webdataset.tar import Sample
from tracestore.interop.webdataset.text import decode_json, decode_text
from tracestore.simulate.recording.recorder import address_of
from tracestore.trace import limits
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG
from tracestore.trace.trace import Trace
from tracestore.trace.variable import Variable

#: The tag that holds a sample's key.
KEY = "__key__"

_PICKLED = ("pkl", "pickle", "pyd", "pth", "pt", "ckpt", "joblib", "dill")
_PNG_DEPTH = 24  # This is the offset of a PNG's bit depth.
_LEAVE_OUT = "leave it out by naming the members to keep with select (--select)"


class SampleDecoder:
    """Turns samples into traces, and records which members it has seen.

    Args:
        fields: The user's choice of members, names and latents.
        integers: The addresses at which whole numbers in JSON become int64, and not float64.

    Attributes:
        present: The spellings of all the members and arrays that have been seen.
        kept: The spellings of the members and arrays that have been imported.
    """

    def __init__(self, fields: FieldSelection, integers: Collection[str] = ()) -> None:
        self._fields, self._integers = fields, integers
        self._bytes_left = 0
        self.present: set[str] = set()
        self.kept: set[str] = set()

    def wants(self, suffix: str) -> bool:
        """Returns whether a member must be read.

        Besides the selected members, an .npz may hold a selected array, and the record of an
        exported sample holds its weight.
        """
        name, extension = _split(suffix)
        return extension == "npz" or suffix == native.RECORD or self._fields.keeps(suffix, name)

    def decode(self, sample: Sample) -> Trace:
        """Returns a sample as a trace, with its key as the tag `__key__`."""
        self._bytes_left = limits.TRACE_BYTES
        variables, weight = {KEY: Variable(KEY, sample.key, kind=TAG)}, 0.0
        for suffix, data in sample.members.items():
            self.present.add(suffix)
            if data is None:
                continue
            with reporting_damage(f"{sample.key}.{suffix}"):
                if suffix == native.RECORD:
                    weight = native.weight_of(data)
                    if not self._fields.keeps(suffix, _split(suffix)[0]):
                        continue
                all_latent = self._fields.is_latent(suffix, _split(suffix)[0])
                for spellings, value in self._values(suffix, data):
                    variable = self._variable(spellings, value, all_latent, _split(suffix)[1])
                    if variables.setdefault(variable.address, variable) is not variable:
                        raise UnstorableError(
                            f"another member is also named {variable.name!r}; "
                            f"give one a new name, as with --rename {spellings[0]}=NAME"
                        )
        # Sort by address, so that the structure doesn't depend on the order of the members.
        return Trace((variables[address] for address in sorted(variables)), weight)

    def _values(self, suffix: str, data: bytes) -> Iterator[tuple[tuple[str, ...], Any]]:
        """Yields the spellings and the value of a member, or of each selected array in an .npz."""
        name, extension = _split(suffix)
        if extension in _PICKLED:
            raise UnstorableError(
                f"it is pickled, and tracestore never loads pickles; {_LEAVE_OUT}"
            )
        if extension not in (*_DECODERS, *_IMAGES, "npz"):
            raise UnstorableError(f"tracestore has no decoder for .{extension}; {_LEAVE_OUT}")
        if suffix.endswith(".gz"):
            data = self._gunzip(data)
        if extension == "npz":
            yield from self._arrays(suffix, name, data)
        elif extension in _IMAGES:
            yield (suffix, name), self._image(data, extension)
        else:
            self._reserve(len(data))
            yield (suffix, name), _DECODERS[extension](data)

    def _variable(
        self, spellings: tuple[str, ...], value: Any, latent: bool, extension: str
    ) -> Variable:
        self.kept.update(spellings)
        name, kind = self._fields.name(*spellings), TAG
        if latent or self._fields.is_latent(*spellings):
            kind = CONTROLLED
            if not isinstance(value, np.ndarray):
                value = _numbers(value, extension in _CLASSES or address_of(name) in self._integers)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "US":
            value = value.tolist()
        elif isinstance(value, np.ndarray):
            kind = OBSERVED
        return Variable(address_of(name), value, kind=kind, name=name)

    def _arrays(self, suffix: str, name: str, data: bytes) -> Iterator[tuple[tuple[str, ...], Any]]:
        """Yields the spelling and the value of each selected array in an .npz member."""
        fields, prefix = self._fields, "" if name == "npz" else f"{name}."
        whole = fields.keeps(suffix, name)
        if fields.name(suffix, name) != name:
            prefix = f"{fields.name(suffix, name)}."
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for array, entry in npy.entries(archive).items():
                own = prefix + array
                self.present.add(own)
                if whole or fields.keeps(own):
                    self.kept.update((suffix, name))
                    self._reserve(entry.file_size)
                    with reporting_damage(f"the array {array!r}"):
                        value = npy.load(npy.read_entry(archive, entry))
                    yield (own,), value

    def _gunzip(self, data: bytes) -> bytes:
        stream: Any = gzip.GzipFile(fileobj=io.BytesIO(data))
        try:
            data = read_up_to(stream, self._bytes_left + 1)
        except gzip.BadGzipFile as error:
            raise ValueError(str(error)) from None
        if len(data) > self._bytes_left:
            self._reserve(len(data))
        return data

    def _image(self, data: bytes, extension: str) -> np.ndarray:
        """Decodes an image to an array of shape [height, width] or [height, width, channels]."""
        Image = require("PIL.Image", "pillow", f".{extension} members")
        try:
            # Some of Pillow's other formats run outside programs.
            image: Any = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP"))
            self._reserve(image.width * image.height * max(len(image.mode), 3))
            if (
                image.format == "PNG"
                and data[_PNG_DEPTH] == 16
                and image.mode.startswith(("RGB", "LA"))
            ):
                self._reserve(image.width * image.height * len(image.mode))
                return _deep_png(data)
            if extension in ("jpg", "jpeg"):  # Photo collections mix in grey and CMYK.
                image = image.convert("RGB")
            elif image.mode == "P":
                image = image.convert("RGBA" if "transparency" in image.info else "RGB")
            return np.asarray(image.convert("L") if image.mode == "1" else image)
        except Image.UnidentifiedImageError:
            raise ValueError("it isn't a JPEG, PNG or WebP image") from None
        except Image.DecompressionBombError as error:
            raise UnstorableError(str(error)) from None
        except (OSError, SyntaxError) as error:
            raise ValueError(f"the image is damaged: {error}") from None

    def _reserve(self, size: int) -> None:
        """Counts bytes against the sample's limit. Call it before allocating them."""
        self._bytes_left -= size
        used = limits.TRACE_BYTES - self._bytes_left
        limits.check("the decoded size of the sample in bytes", used, limits.TRACE_BYTES)


def _split(suffix: str) -> tuple[str, str]:
    """Returns a member's name and type: `x.npy` gives (x, npy), and `jpg` gives (jpg, jpg)."""
    name, _, extension = suffix.removesuffix(".gz").rpartition(".")
    return name or extension, extension


def _deep_png(data: bytes) -> np.ndarray:
    """Decodes a PNG with 16 bits of colour, of which Pillow would keep only the high 8."""
    png = require("png", "pypng", "16-bit colour PNGs")
    try:
        width, height, rows, info = png.Reader(bytes=data).read()
        pixels = np.array(list(itertools.islice(rows, height)), np.uint16)
    except png.Error as error:
        raise ValueError(f"the image is damaged: {error}") from None
    return pixels.reshape(height, width, info["planes"])


def _class(data: bytes) -> int:
    text = decode_text(data).strip()
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        raise ValueError(f"a class must be a whole number, not {text[:20]!r}")
    return int(text)


def _numbers(value: Any, integers: bool) -> np.ndarray:
    """Converts a latent's JSON value to an array of float64, or of bool if it has only booleans.

    JSON has one type of number, so `1` and `1.0` both become floats. With `integers`, whole numbers
    become int64.
    """
    try:
        given = np.array(value, object) if _is_numeric(value) else None
        array = None if given is None else given.astype(np.float64)
    except (ValueError, OverflowError):
        array = None
    if given is None or array is None:
        raise UnstorableError(f"a latent must be a number or an array of them, not {value!r:.40}")
    if {*map(type, given.flat)} == {bool}:
        return array.astype(bool)
    if integers and all(-(2**63) <= number < 2**63 and number % 1 == 0 for number in given.flat):
        return given.astype(np.int64)
    for number, rounded in zip(given.flat, array.reshape(-1).tolist()):
        if isinstance(number, int) and number != rounded:
            raise UnstorableError(f"the latent {number} has more digits than a float holds")
    return array


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if type(value) is list else isinstance(value, int | float)


_CLASSES = ("cls", "cls2", "index", "inx", "id")
_IMAGES = ("jpg", "jpeg", "png", "webp")
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "npy": npy.load,
    **dict.fromkeys(("json", "jsn"), decode_json),
    **dict.fromkeys(("txt", "text", "transcript"), decode_text),
    **dict.fromkeys(_CLASSES, _class),
}
