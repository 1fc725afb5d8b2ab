"""A person's scans of every modality, each with the function that measures it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from bids_app.core.extraction import Context, Extraction, Source
from bids_app.core.modalities import MODALITIES
from bids_app.core.settings import ParticipantOptions
from bids_app.dataset.entities import bids_name
from bids_app.dataset.layout import Person

Finder = Callable[[Person, ParticipantOptions], Iterable[Source[Any]]]
Measurer = Callable[[Source[Any], Context], list[Extraction]]

_PIPELINES: list[tuple[Finder, Measurer]] = [
    (resolve_name(f"bids_app.{find}"), resolve_name(f"bids_app.{measure}"))
    for find, measure in dict.fromkeys(p for entry in MODALITIES.values() for p in entry.pipelines)
]


@dataclass(frozen=True)
class Scan:
    """A source with the function that measures it. `name` begins its output files' names."""

    name: str
    source: Source[Any]
    measure: Measurer

    @property
    def session(self) -> str:
        return self.source.entities.get("ses", "")


def find_scans(person: Person, options: ParticipantOptions) -> list[Scan]:
    return [
        Scan(bids_name({"sub": person.label, **source.entities}), source, measure)
        for find, measure in _PIPELINES
        for source in find(person, options)
    ]


def rivals(scan: Scan, scans: list[Scan]) -> list[Scan]:
    """The other scans whose results would be written under this one's name."""
    key = (scan.name, scan.source.datatype)
    return [s for s in scans if s is not scan and (s.name, s.source.datatype) == key]
