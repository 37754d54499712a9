"""Implements `tracestore info`, which summarizes a dataset."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import click

from tracestore.cli import console, options
from tracestore.jobs.results import nonfinite_text, weights_text
from tracestore.jobs.summary import summarize

_ADDRESS_COLUMNS = 60


@click.command()
@click.argument("path", metavar="DIR")
@options.as_json
@options.allow_incomplete
@options.storage_options
def info(path: str, as_json: bool, **opening: Any) -> None:
    """Show counts, size, lengths, jobs, history and the commonest structures."""
    summary = summarize(options.open_store(path, **opening))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    count, lengths = summary["num_traces"], summary["lengths"]
    size = console.size_text(summary["bytes"])
    lines = [
        ("dataset", summary["path"]),
        ("traces", f"{count:,}, {'sorted' if summary['is_sorted'] else 'not sorted'}"),
        ("shelves", f"{summary['num_files']:,}"),
        ("size", f"{size}, {summary['bytes'] / count:,.0f} bytes a trace" if count else size),
        ("addresses", f"{summary['num_addresses']:,}"),
        ("structures", f"{summary['num_structures']:,}"),
    ]
    if count:
        lines.append(("lengths", "{min} to {max}, mean {mean:.1f}".format(**lengths)))
    if summary["num_failures"]:
        lines.append(("failures", f"{summary['num_failures']:,} runs raised and were drawn again"))
    if (nonfinite := summary["nonfinite"]) is None:
        lines.append(("NaN or inf", "unknown; dataset.statistics() counts them, as does a sort"))
    else:
        lines.append(("NaN or inf", nonfinite_text(nonfinite) if nonfinite else "none"))
    if (effective := summary["effective_sample_size"]) is not None:
        lines.append(("weights", weights_text(effective, count)))
    for job in summary["jobs"]:
        lines += _job_lines("job", job)
    for record in summary["history"]:
        lines += _history_lines(record)
    lines += [("missing", gap) for gap in summary["missing"]]
    for label, text in lines:
        console.say(text, f"{label:<11}")
    if count:
        console.say("")
        console.say("", f"{'structure':<32} {'traces':>11} {'share':>6} {'length':>6}  addresses")
    for row in summary["structures"]:
        addresses = " ".join(row["addresses"])
        if len(addresses) > _ADDRESS_COLUMNS:
            addresses = "..." + addresses[3 - _ADDRESS_COLUMNS :]
        share = row["count"] / count
        console.say(
            f"{row['hash']} {row['count']:>11,} {share:>6.1%} {row['length']:>6}  {addresses}"
        )


def _job_lines(label: str, job: dict[str, Any]) -> Iterator[tuple[str, str]]:
    model = job["options"].get("model")
    details = f", {model}, seed {job['options'].get('seed')}" if model else ""
    yield label, f"{job['id']} {job['kind']}{details}"
    if proposal := job["options"].get("proposal"):
        yield "  proposal", str(proposal)
    if not job["sources"]:  # The tags and metadata of a sort only repeat those of its sources.
        for key in filter(job.get, ("tags", "metadata")):
            yield f"  {key}", json.dumps(job[key], ensure_ascii=False)
    for source in job["sources"]:
        yield from _job_lines("mapped from" if job["kind"] == "map" else "sorted from", source)


def _history_lines(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if record["kind"] == "cut":
        counts = f"{record.get('num_traces')} of {record.get('of')} traces"
        yield "history", f"{'':<20} cut by {record.get('by')}, {counts}"
        return
    date = f"{record['date']!s:.16} UTC".replace("T", " ", 1) if record.get("date") else "undated"
    details = [f"{record['kind']} {record.get('job')}"]
    details += [str(record[key]) for key in ("model", "function") if key in record]
    details += [f"seed {record['seed']}"] if "seed" in record else []
    yield "history", f"{date:<20} {', '.join(details)}"
    code = {"commit": record.get("commit"), **(record.get("versions") or {})}
    if known := [f"{name} {value}" for name, value in code.items() if value]:
        yield " ", f"{'':<20} {', '.join(known)}"
