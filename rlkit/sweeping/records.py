"""What a sweep's folder records, so that the same command can go on from there."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.redaction import HIDDEN, hide
from rlkit.run_files import SUPERSEDED, TRIAL, VERSION, check_version, make_superseded, read_json
from rlkit.sweeping.trial import Ending, Trial
from rlkit.trainer.ledger import numbered_checkpoints
from rlkit.trainer.logging.plain_data import write_json


def read_record(file: Path) -> dict[str, Any] | None:
    if not file.exists():
        return None
    try:
        record = read_json(file)
    except ValueError:
        record = {}
    if "version" not in record:
        raise ValueError(
            f"{file} is damaged, or is not a sweep's. Move its folder away to run that part again, "
            "or choose another run_dir."
        )
    check_version(file, record)
    return hide(record)  # the first release wrote secrets


def write_record(file: Path, record: Mapping[str, Any]) -> None:
    write_json(file, {"version": VERSION, **record})


def rename_revealing(trial: Trial, root: Path) -> None:
    """The first release named folders after secrets too. Such a trial moves to its present name."""
    folder = root / trial.folder
    if HIDDEN not in f"{trial.method} {trial.settings['env']}" or folder.exists():
        return
    for file in root.glob(f"*/*/{folder.name}/{TRIAL}"):
        record = read_record(file) or {}
        if (record.get("method"), record.get("settings")) == (trial.method, trial.settings):
            os.renames(file.parent, folder)
            return


def earlier_result(trial: Trial, folder: Path) -> dict[str, Any] | None:
    """That of a finished run in the folder. Raises if the folder belongs to another experiment."""
    record = read_record(folder / TRIAL)
    if record is None:
        if folder.is_dir() and any(folder.glob("[!.]*")):
            raise FileExistsError(f"{folder} is no trial of a sweep. Choose another run_dir.")
        return None
    old, new = record.get("settings", {}), trial.settings
    is_resumable = numbered_checkpoints(folder) and not record.get("error")
    if old != new and (record.get("result") or is_resumable):
        name = next(name for name in {**old, **new} if old.get(name, ...) != new.get(name, ...))
        raise FileExistsError(
            f"{folder} was run with {name} = {old.get(name, 'its default')}, and now that is "
            f"{new.get(name, 'its default')}. Choose another run_dir, or move that "
            "method's folder out of it."
        )
    return record.get("result")


def open_folder(trial: Trial, folder: Path) -> None:
    """Set aside an earlier attempt that cannot be resumed. Nothing is deleted."""
    record = read_record(folder / TRIAL)
    if record and not (record.get("settings") == trial.settings and numbered_checkpoints(folder)):
        aside = make_superseded(folder)
        for path in list(folder.iterdir()):
            if path.name != SUPERSEDED:
                path.rename(aside / path.name)
    note(trial, folder, {})


def note(trial: Trial, folder: Path, ending: Ending) -> None:
    """Write the trial's record. `ending` is empty while the trial is unfinished."""
    about = {"method": trial.method, "seed": trial.seed, "settings": trial.settings}
    write_record(folder / TRIAL, {**about, **ending})
