"""Naming the results of upstream tools, of which a person can have several copies."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

from bids_app.core.extraction import Source
from bids_app.core.settings import ParticipantOptions
from bids_app.dataset.layout import FS_SUBJECTS_DIR, File

Data = TypeVar("Data")


def distinct(
    found: list[tuple[File, Source[Data]]], options: ParticipantOptions
) -> list[Source[Data]]:
    """Give sources different entities, where one tool's results for a scan are in two places.

    A folder named on the command line displaces those that were merely found. What remains is
    all kept, with its dataset's name in `desc`, for the user to choose from.
    """
    groups = defaultdict(list)
    for file, source in found:
        groups[frozenset(source.entities.items())].append((file, source))
    named = {FS_SUBJECTS_DIR, *options.derivatives}
    named_roots = {options.fs_subjects_dir, *options.derivatives.values()}
    sources = []
    for group in groups.values():
        kept = [(f, s) for f, s in group if f.dataset in named or f.root in named_roots] or group
        tags = [re.sub(r"[^A-Za-z0-9]", "", file.dataset) for file, _ in kept]
        for number, (tag, (_, source)) in enumerate(zip(tags, kept, strict=True), 1):
            if len(kept) > 1:
                desc = f"{source.origin}+{tag}{number if tags.count(tag) > 1 else ''}"
                source = replace(source, entities={**source.entities, "desc": desc})
            sources.append(source)
    return sources
