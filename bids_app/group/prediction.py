"""`group --model`: predict people with a saved model, and write a page for each."""

from dataclasses import replace
from pathlib import Path

from bids_app.core.errors import Exit, Refusal, listing
from bids_app.core.files import write_json, write_text
from bids_app.core.labels import file_name
from bids_app.core.progress import say, track
from bids_app.core.settings import CohortOptions, Run
from bids_app.dataset.derivative import describe
from bids_app.dataset.models import DAMAGE, damaged, load_model
from bids_app.evaluation.model import Model
from bids_app.evaluation.results import Finding
from bids_app.group import writing
from bids_app.group.assessment import assess
from bids_app.group.assessor import REFERENCE
from bids_app.group.gathering import gather
from bids_app.reports.patient import index_page, patient_page

_MOST_LINES = 30


def predict(run: Run, options: CohortOptions, model_dir: Path) -> Exit:
    model, checksum = load_model(model_dir)
    options = replace(options, trained_site_column=str(model.card.get("site_column") or ""))
    found = gather(run, options, training=False)
    chosen = set(run.selection.participants)
    names = [person.id for person in found.people if not chosen or person.id in chosen]
    for note in found.notes:
        say(f"NOTE {note}")
    if unmeasured := [f"sub-{n}" for n in names if not (found.measurements[n] or found.failed[n])]:
        say(f"NOTE Not predicted, having no features: {listing(unmeasured, 50)}.")
    if run.dry_run:
        print(f"{len(names) - len(unmeasured)} participants would be given to {model_dir}.")
        return Exit.OK
    describe(run)
    try:
        findings = assess(model, found, names, run, options)
    except (Refusal, OSError):
        raise
    except DAMAGE as error:
        raise damaged(model_dir, error) from error
    refused = [
        f"sub-{f.participant}: {f.refusal}" for f in findings if f.refusal not in ("", REFERENCE)
    ]
    if all(finding.refusal for finding in findings):
        raise Refusal("\n".join(["Nobody can be predicted.", *refused[:_MOST_LINES]]))

    group = run.output_dir / "group"
    if not (run.output_dir / "group.html").exists():
        writing.write_features(group, found)
    folder = _write(group, model, checksum, findings)
    for line in _summary(model, findings)[:_MOST_LINES] + [f"REFUSED {text}" for text in refused]:
        say(line)
    say(f"Predictions: {group / 'predictions.tsv'}\nPages: {folder / 'index.html'}")
    return Exit.BAD_DATA if refused else Exit.OK


def _write(group: Path, model: Model, checksum: str, findings: list[Finding]) -> Path:
    """Each model keeps its own folder, so that no other's predictions are ever lost."""
    name = f"{file_name(model.card['recipe'])}_{model.contrast.folder[:120]}_{checksum[:8]}"
    folder = group / "predictions" / name
    for finding in track(findings, len(findings), "Pages"):
        stem = f"sub-{file_name(finding.participant)}"
        writing.write_findings(folder / f"{stem}_prediction.tsv", model, [finding])
        write_text(folder / f"{stem}.html", patient_page(model, finding))
    write_text(folder / "index.html", index_page(model, findings))
    for home in (folder, group):
        writing.write_findings(home / "predictions.tsv", model, findings)
    write_json(group / "predictions.json", {"Model": checksum, "KeptIn": f"predictions/{name}"})
    return folder


def _summary(model: Model, findings: list[Finding]) -> list[str]:
    classes, lines = model.contrast.classes, []
    for finding in findings:
        if finding.probabilities is not None:
            answer = f"{finding.label(classes)} ({finding.probabilities.max():.2f})"
            if len(possible := finding.possible(classes)) > 1:
                answer = f"{' or '.join(possible)}; most likely {answer}"
            remarks = "".join(f"; {text}" for text in (*finding.flags, *finding.notes))
            lines.append(
                f"sub-{finding.participant}: {'no label' if finding.flags else answer}{remarks}"
            )
    return lines
