"""A Boutiques descriptor of the command line, as the BIDS execution specification asks."""

import argparse
import json
from typing import Any

from bids_app import __version__

_RESERVED_IDS = {
    "bids_dir": "InputDataset",
    "output_dir": "OutputLocation",
    "analysis_level": "AnalysisLevel",
    "participant_label": "SubjectLabel",
    "help": "Help",
    "version": "ToolVersion",
}
_EXISTING_FILES = (
    "bids_dir",
    "bids_filter_file",
    "fs_subjects_dir",
    "model",
    "feature_table",
    "exclude",
)


def descriptor(parser: argparse.ArgumentParser) -> str:
    actions = sorted(parser._actions, key=lambda action: bool(action.option_strings))
    inputs = [_input(action) for action in actions]
    content = {
        "name": parser.prog,
        "tool-version": __version__,
        "description": parser.description,
        "schema-version": "0.5",
        "command-line": " ".join([parser.prog, *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [
            {"id": "Results", "name": "BIDS derivatives", "path-template": "[OutputLocation]"}
        ],
        "custom": {"BIDSAppSpecVersion": "0.1.0"},
    }
    return json.dumps(content, indent=2)


def _input(action: argparse.Action) -> dict[str, Any]:
    name = _RESERVED_IDS.get(action.dest, action.dest.title().replace("_", ""))
    entry: dict[str, Any] = {
        "id": name,
        "name": action.dest.replace("_", " "),
        "description": action.help,
        "type": _type(action),
        "optional": bool(action.option_strings),
        "value-key": f"[{name}]",
    }
    if action.option_strings:
        entry["command-line-flag"] = next(f for f in action.option_strings if f.startswith("--"))
    if action.choices:
        entry["value-choices"] = list(action.choices)
    if entry["type"] == "Number":
        entry["integer"] = True
    if action.nargs:
        entry["list"] = True
    if isinstance(action.nargs, int) and action.nargs:
        entry |= {"min-list-entries": action.nargs, "max-list-entries": action.nargs}
    return entry


def _type(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "Flag"
    if action.dest in _EXISTING_FILES:
        return "File"
    return "Number" if action.metavar in ("N", "DAYS") else "String"
