"""Which of a person's scans belong together in one row."""

from collections import defaultdict
from dataclasses import dataclass, field

from bids_app.core.errors import listing
from bids_app.dataset.participants import Participant
from bids_app.dataset.visits import days_apart
from bids_app.group.gathering import Measurement


@dataclass(frozen=True, eq=False)
class Row:
    """`spare`: a control's scans on a further scanner, which only serve as reference."""

    person: Participant
    measurements: list[Measurement]
    spare: bool = False

    @property
    def session(self) -> str:
        return min((m.session for m in self.measurements if m.session), default="")


@dataclass
class Joined:
    rows: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def join_visits(person: Participant, measurements: list[Measurement], interval: float) -> Joined:
    """A modality that was measured once joins the others. Repeats are problems."""
    joined = Joined()
    channels: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for item in sorted(measurements, key=lambda m: (m.session, m.channel, m.source)):
        channels[item.channel][item.scanner if person.is_control else ""].append(item)
    own: list[Measurement] = []
    for channel, by_scanner in channels.items():
        first, *further = by_scanner.values()
        own += first
        joined.rows += [Row(person, scans, spare=True) for scans in further]
        joined.problems += [
            _repeats(person, channel, s) for s in by_scanner.values() if _repeated(s)
        ]
    if own:
        joined.rows.insert(0, Row(person, _close_in_time(person, own, interval, joined.notes)))
    return joined


def _repeated(scans: list[Measurement]) -> bool:
    sessions = {scan.session for scan in scans} - {""}
    return len(sessions) > 1 or len({scan.source for scan in scans}) < len(scans)


def _repeats(person: Participant, channel: str, scans: list[Measurement]) -> str:
    names = sorted({scan.name for scan in scans})
    return (
        f"sub-{person.id} has {channel} more than once ({listing(names)}). "
        'Choose one with --session-label or --bids-filter-file ("run": [1, null] keeps first runs '
        "and scans with no run), or leave them out with --exclude."
    )


def _close_in_time(
    person: Participant, scans: list[Measurement], interval: float, notes: list[str]
) -> list[Measurement]:
    """The visits that hold the most modalities and lie within `interval` days of each other."""
    sessions = sorted({scan.session for scan in scans})
    apart = {(a, b): days_apart(person.visits, a, b) for a in sessions for b in sessions}

    def around(first: str) -> list[Measurement]:
        together = [first]
        for other in sorted(sessions, key=lambda other: apart[first, other] or 0):
            if all((apart[other, session] or 0) <= interval for session in together):
                together.append(other)
        return [scan for scan in scans if scan.session in together]

    kept = max(map(around, sessions), key=lambda some: len({scan.channel for scan in some}))
    if dropped := sorted({scan.name for scan in scans if scan not in kept}):
        notes.append(
            f"Not used, being over {interval:g} days from the other scans: {listing(dropped)}."
        )
    if any(apart[a.session, b.session] is None for a in kept for b in kept):
        notes.append("Visits with no dates were taken to be close enough in time to be joined.")
    return kept
