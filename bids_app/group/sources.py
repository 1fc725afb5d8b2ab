"""Take each feature from one source, measured in one way."""

import json
from collections import Counter, defaultdict
from statistics import median
from typing import Any

from bids_app.core.errors import Refusal, listing
from bids_app.evaluation.cohort import Feature
from bids_app.group.gathering import Measurement
from bids_app.group.visits import Row

_WINDOW_TOLERANCE = 0.2
_PLATEAU_MINUTES = (170, 390)  # FP-CIT and its like are read anywhere from 3 to 6 hours


def names_of(measurement: Measurement) -> list[str]:
    """The features and stores of voxels that a measurement has, as a model names them."""
    channel = measurement.channel
    features = [Feature.name_of(channel, *key) for key in measurement.values]
    return features + [f"{channel} {kind}" for kind in measurement.maps]


def choose_sources(rows: list[Row], volume_source: str | None, regions_from: str) -> dict[str, str]:
    """For each feature and store, the source that covers most of these training rows."""
    measurements = [m for row in rows for m in row.measurements]
    forced = _volume_source(measurements, volume_source)
    coverage: dict[str, Counter[str]] = defaultdict(Counter)
    for item in measurements:
        for name in names_of(item):
            coverage[item.source][name] += not (
                forced and name.startswith("anat_") and item.source != forced
            )

    def preference(source: str) -> tuple[bool, bool, str]:
        """On a tie: the recipe's kind of regions, then what parkdx measures from raw scans."""
        by_template = source.endswith("template")
        return (
            by_template != (regions_from == "template"),
            source not in ("parkdx", "template"),
            source,
        )

    chosen: dict[str, tuple[int, str]] = {}
    for source in sorted(coverage, key=preference):
        for name, count in coverage[source].items():
            if count > chosen.get(name, (0,))[0]:
                chosen[name] = count, source
    return {name: source for name, (_, source) in sorted(chosen.items())}


def _volume_source(measurements: list[Measurement], asked: str | None) -> str | None:
    found = {m.source.casefold(): m.source for m in measurements if m.channel == "anat"}
    if asked and found and asked.casefold() not in found:
        raise Refusal(f"--volume-source {asked}: the cohort's volumes come from {listing(found)}.")
    return found.get(asked.casefold()) if asked else None


def method_key(measurement: Measurement) -> str:
    return f"{measurement.channel} {measurement.source}"


def usual_methods(measurements: list[Measurement]) -> dict[str, dict[str, Any]]:
    """How most scans of each channel and source were measured, with the median time window."""
    grouped = defaultdict(list)
    for item in measurements:
        grouped[method_key(item)].append(item.method)
    usual = {}
    for key, methods in sorted(grouped.items()):
        rest = Counter(json.dumps({**m, "window": None}, sort_keys=True) for m in methods)
        method = json.loads(min(rest, key=lambda text: (-rest[text], text)))
        del method["window"]
        if windows := [m["window"] for m in methods if m.get("window")]:
            method["window"] = [median(ends) for ends in zip(*windows, strict=True)]
        usual[key] = method
    return usual


def difference(measurement: Measurement, usual: dict[str, Any]) -> str | None:
    """How this scan was measured otherwise, if it was."""
    own: dict[str, Any] = measurement.method
    keys = sorted((own.keys() | usual.keys()) - {"window"})
    found = [f"{k} {own.get(k)}, not {usual.get(k)}" for k in keys if own.get(k) != usual.get(k)]
    if own.get("window") and usual.get("window") and not _alike(own["window"], usual["window"]):
        minutes = "minutes {:g} to {:g} after injection, not {:g} to {:g} (see --pet-window)"
        found.append(minutes.format(*own["window"], *usual["window"]))
    return f"{measurement.name} ({measurement.source}) has {listing(found)}" if found else None


def _alike(window: list[float], usual: list[float]) -> bool:
    middles = sum(window) / 2, sum(usual) / 2
    on_plateau = all(_PLATEAU_MINUTES[0] <= middle <= _PLATEAU_MINUTES[1] for middle in middles)
    return on_plateau or abs(middles[0] - middles[1]) <= _WINDOW_TOLERANCE * middles[1]
