"""Describes a network's observations and choices in words, for `print(network)`."""

from __future__ import annotations

from tracestore.inference.network.blueprint import OWN, Blueprint, Choice, Observation
from tracestore.inference.network.observations import shape_text

_MOST_LINES = 12


def describe(blueprint: Blueprint) -> list[str]:
    """Returns a line for each observation and each choice, or for the first few of many."""
    observations = [_observation(each) for each in blueprint.observations]
    choices = [_choice(each, blueprint) for each in blueprint.choices]
    return ["observations:", *_shortened(observations), "choices:", *_shortened(choices)]


def _observation(observation: Observation) -> str:
    encoder = "your own" if observation.encoder == OWN else observation.encoder
    repeats = " and its repeats" if observation.counters else ""
    shape, more = shape_text(observation.shape), ", also sorted" * observation.also_sorted
    return f"{observation.label}{repeats}, {shape}: {encoder} encoder{more}"


def _choice(choice: Choice, blueprint: Blueprint) -> str:
    name = choice.address + (" and its repeats" if any(choice.counters) else "")
    if not choice.kinds:
        return f"{name}: from the prior"
    facts = ["shared weights" if choice.shared else "own weights"]
    if choice.axis is not None:
        lead = blueprint.observations[blueprint.axes[choice.axis].observations[0]]
        facts.append(f"along {lead.label}")
    if choice.parallel:
        facts.append("rows drawn independently")
    if choice.stand_in:
        facts.append("no stored prior")
    return f"{name}: {', '.join(facts)}"


def _shortened(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _MOST_LINES:,} more"] if len(lines) > _MOST_LINES else []
    return [f"  {line}" for line in [*lines[:_MOST_LINES], *more]]
