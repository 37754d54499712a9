"""Converts traces to samples that any WebDataset reader can decode, and back, bit for bit.

    tracestore.json    the id, the weight, each variable's site, and a checksum
    NAME.npy, .json    an observation, a tag or the result
    latents.npz        the choices by address, in execution order
    parameters.npz     the arrays of distributions and notes, in the order of their forms

Every number is stored once, in the member that a reader would use.
"""

from __future__ import annotations

import io
import json
import math
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from tracestore.damage import reporting_damage
from tracestore.errors import FormatVersionError
from tracestore.interop import npy, variable_arrays
from tracestore.interop.webdataset.tar import SAMPLE_BYTES
from tracestore.interop.webdataset.text import JSON_BYTES, decode_json
from tracestore.messages import quoted
from tracestore.storage import checksummed_json
from tracestore.trace import forms, limits
from tracestore.trace.forms import Form
from tracestore.trace.site import CONTROLLED, UNCONTROLLED, Site
from tracestore.trace.trace import Trace
from tracestore.trace.values import restore_value
from tracestore.trace.variable import Variable, to_bytes

RECORD, LATENTS, PARAMETERS = "tracestore.json", "latents.npz", "parameters.npz"
_VERSION = 1
_CHOICES = (CONTROLLED, UNCONTROLLED)
#: Matches an array name that numpy would shorten, or that would be unpacked outside its folder.
_UNSAFE_NAME = re.compile(r"\.npy$|^[A-Za-z]:|\\|(^|/)[. ]*/")
_IMPORT_AS_DATA = "to import its members as plain data, name them with select (--select)"


def member_names(sites: Iterable[Site]) -> dict[str, str]:
    """Returns a file stem that WebDataset accepts, for each address outside latents.npz."""
    names = {site.address: site.name for site in sites if not _is_choice(site)}
    uses = Counter(names.values())
    wishes = {a: name if name and uses[name] == 1 else a for a, name in names.items()}
    stems = {a: re.sub(r"[^\w#-]+", "_", w.lower())[:48].strip("_#") for a, w in wishes.items()}
    taken, result = {"", RECORD.partition(".")[0]}, {}
    for address in sorted(stems, key=lambda a: (stems[a] != wishes[a], a)):
        stem = stems[address]
        result[address] = (
            stem if stem not in taken else f"{stem}-{checksummed_json.digest(address)}"
        )
        taken.add(result[address])
    return result


def possible_members(sites: Iterable[Site], stems: Mapping[str, str]) -> list[str]:
    """Returns the names of all the members that a sample with some of these sites may have."""
    members = {RECORD}
    for site in sites:
        members.add(_member(site, stems))
        if variable_arrays.parameters(site):
            members.add(PARAMETERS)
    return sorted(members)


def encode(trace: Trace, stems: Mapping[str, str]) -> dict[str, bytes]:
    """Returns the members of a trace's sample, by name. `stems` comes from `member_names`."""
    members: dict[str, bytes] = {}
    latents: list[tuple[str, bytes]] = []
    parameters: list[tuple[str, bytes]] = []
    variables = []
    for variable in trace.variables:
        site, value, distribution, notes = to_bytes(variable)
        member, typed = _member(site, stems), False
        if site.value == forms.JSON:
            members[member], typed = _to_json(value)
        elif _is_choice(site):
            latents.append((site.address, _value_to_npy(site, value)))
        else:
            members[member] = _value_to_npy(site, value)
        arrays = variable_arrays.to_parameters(site, _one_row(distribution + notes))
        for (path, _), array in zip(variable_arrays.parameters(site), arrays):
            parameters.append((f"{site.address}/{path}", _to_npy(array)))
        variables.append(
            b'{"member":%s,%s"site":%s}'
            % (json.dumps(member).encode(), b'"typed":true,' * typed, site.text)
        )
    for member, files in ((LATENTS, latents), (PARAMETERS, parameters)):
        if files:
            members[member] = _to_npz(files)
    weight = trace.log_importance_weight
    record = {
        "format": _VERSION,
        "id": trace.id,
        "log_importance_weight": weight if math.isfinite(weight) else str(weight),
        "checksum": _checksum(trace),
    }
    text = json.dumps(record).encode()[:-1] + b', "variables": [%s]}' % b",".join(variables)
    members = {RECORD: text, **members}
    # The importer's limits apply here too, so that every export can be imported.
    size = sum(1024 + len(data) for data in members.values())
    limits.check(f"the size in bytes of the trace {trace.id} as a sample", size, SAMPLE_BYTES)
    longest = max(len(data) for member, data in members.items() if member.endswith(".json"))
    limits.check(f"the size in bytes of JSON in the trace {trace.id}", longest, JSON_BYTES)
    return members


def decode(members: Mapping[str, Any]) -> Trace:
    """Rebuilds a trace from its sample's members. Raises ValueError if they have been changed."""
    match decode_json(members[RECORD]):
        case {"format": int(version)} if version > _VERSION:
            raise FormatVersionError.found(RECORD, f"format version {version}")
        case {
            "id": str(identity),
            "log_importance_weight": float() | str() as weight,
            "checksum": checksum,
            "variables": list(entries),
        }:
            latents, parameters = (_from_npz(members, name) for name in (LATENTS, PARAMETERS))
            used = Counter(e.get("member") for e in entries if _is_entry(e))
            if any(count > 1 and member != LATENTS for member, count in used.items()):
                raise ValueError(f"{RECORD} uses a member twice")
            variables = [_variable(entry, members, latents, parameters) for entry in entries]
            trace = Trace(variables, float(weight), id=identity)
        case _:
            raise ValueError(f"{RECORD} is malformed")
    if added := members.keys() - {RECORD, PARAMETERS, *used}:
        raise ValueError(f"it has gained {quoted(added)} since it was exported; {_IMPORT_AS_DATA}")
    if checksum != _checksum(trace) or next(latents, None) or next(parameters, None):
        raise ValueError(f"it was damaged or changed since it was exported; {_IMPORT_AS_DATA}")
    return trace


def weight_of(record: bytes) -> float:
    """Returns the log importance weight in a sample's record."""
    match decode_json(record):
        case {"log_importance_weight": float() | str() as weight}:
            return float(weight)
    raise ValueError("it is malformed")


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("member"), str) and "site" in entry


def _variable(
    entry: Any, members: Mapping[str, Any], latents: Iterator[bytes], parameters: Iterator[bytes]
) -> Variable:
    """Rebuilds the variable of one entry in the record, taking its arrays from the iterators."""
    if not _is_entry(entry):
        raise ValueError(f"{RECORD} lists a malformed variable")
    site = variable_arrays.site_from_json(entry["site"], RECORD)
    member = entry["member"]
    if member not in members:
        raise ValueError(f"it lacks the member {member!r}; {_IMPORT_AS_DATA}")
    data = next(latents, b"") if _is_choice(site) else members[member]
    with reporting_damage(PARAMETERS):
        expected = variable_arrays.parameters(site)
        arrays = [_from_npy(form, next(parameters, b"")) for _, form in expected]
    with reporting_damage(member):
        values: Any
        if site.value != forms.JSON:
            values = _from_npy(site.value, data)
        else:
            values = [restore_value(forms.JSON, data) if entry.get("typed") else decode_json(data)]
        return variable_arrays.to_variables(site, values, arrays)[0]


def _is_choice(site: Site) -> bool:
    return site.kind in _CHOICES and site.value != forms.JSON


def _member(site: Site, stems: Mapping[str, str]) -> str:
    if _is_choice(site):
        return LATENTS
    return f"{stems[site.address]}.{'json' if site.value == forms.JSON else 'npy'}"


def _checksum(trace: Trace) -> str:
    """Returns a hash of a whole trace, since a tar file has checksums only for its headers."""
    digest = xxhash.xxh3_64(f"{trace.id} {trace.log_importance_weight!r}".encode(errors="replace"))
    for site, value, distribution, notes in map(to_bytes, trace.variables):
        digest.update(struct.pack("<Q", len(value)) + site.text + value + distribution + notes)
    return digest.hexdigest()


def _one_row(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)[None]


def _value_to_npy(site: Site, value: bytes) -> bytes:
    return _to_npy(variable_arrays.to_array(site.value, _one_row(value)))


def _to_npy(array: np.ndarray) -> bytes:
    """Returns the only row of a [1, *shape] array as an .npy file."""
    return npy.header_bytes(array.dtype, array.shape[1:]) + array.tobytes()


def _from_npy(form: Form, data: bytes) -> np.ndarray:
    """Reads an .npy file as a [1, *shape] array. Raises if it doesn't have the given form."""
    array = npy.load(data)
    if array.dtype != variable_arrays.exported_dtype(form) or array.shape != form[2]:
        raise ValueError(
            f"{array.dtype}{list(array.shape)} was {form[1]}{list(form[2])} when it was exported; "
            + _IMPORT_AS_DATA
        )
    return array[None]


def _to_json(stored: bytes) -> tuple[bytes, bool]:
    """Returns the JSON to export for a value, and whether it is in the typed, stored notation.

    Plain JSON is used wherever it loses nothing.
    """
    try:
        plain = json.dumps(restore_value(forms.JSON, stored)).encode()
        if variable_arrays.json_bytes(decode_json(plain)) == stored:
            return plain, False
    except (TypeError, ValueError):
        pass
    return stored, True


def _to_npz(arrays: list[tuple[str, bytes]]) -> bytes:
    """Packs (name, .npy file) pairs as an .npz file, replacing unsafe or repeated names."""
    buffer, taken = io.BytesIO(), set()
    with zipfile.ZipFile(buffer, "w") as archive:
        for position, (name, data) in enumerate(arrays):
            if not name.isprintable() or len(name) > 4096 or _UNSAFE_NAME.search(name):
                name = f"#{position}"
            while name in taken:
                name += "#"
            taken.add(name)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data)
    return buffer.getvalue()


def _from_npz(members: Mapping[str, Any], member: str) -> Iterator[bytes]:
    """Returns an iterator over the .npy files in an .npz member. A missing member has none."""
    if member not in members:
        return iter(())
    with reporting_damage(member), zipfile.ZipFile(io.BytesIO(members[member])) as archive:
        entries = npy.entries(archive).values()
        limits.check("its size in bytes", sum(e.file_size for e in entries), SAMPLE_BYTES)
        return iter([npy.read_entry(archive, entry) for entry in entries])
