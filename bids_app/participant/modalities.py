"""The table of modalities. Those that give an anatomy come before those that use one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bids_app.core.extraction import Context, Extraction, Source
from bids_app.core.settings import ParticipantOptions
from bids_app.dataset import anatomy, diffusion, nuclear, volumes
from bids_app.dataset.layout import Person
from bids_app.dataset.outputs import bids_name
from bids_app.features.anatomy import measure as measure_anatomy
from bids_app.features.diffusion import measure as measure_diffusion
from bids_app.features.nuclear import measure as measure_nuclear
from bids_app.features.volumes import measure as measure_volumes

Finder = Callable[[Person, ParticipantOptions], list[Source[Any]]]
Measurer = Callable[[Source[Any], Context], list[Extraction]]

MODALITIES: tuple[tuple[Finder, Measurer], ...] = (
    (volumes.find, measure_volumes),
    (anatomy.find, measure_anatomy),
    (nuclear.find, measure_nuclear),
    (diffusion.find, measure_diffusion),
)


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
        for find, measure in MODALITIES
        for source in find(person, options)
    ]


def rivals(scan: Scan, scans: list[Scan]) -> list[Scan]:
    """The other scans whose results would be written under this one's name."""
    key = (scan.name, scan.source.datatype)
    return [s for s in scans if s is not scan and (s.name, s.source.datatype) == key]
