"""Checks on where output goes. They need no torch, so a command can make them first."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

from ppo_gym.errors import InputError
from ppo_gym.writing import user_path

ACTIONS = "actions.{rank}.bin"
ADVANTAGES, EPISODES, LOCK = "advantages.html", "episodes.jsonl", ".lock"
METRICS, TRACKER_ID = "ppo-gym-curves.csv", "{tracker}-run-id.json"
HPARAMS, TRACKER_SENT = "config.tfevents", "{tracker}-sent.json"
STAGE_RUN = "run"  # inside a model's folder, whose own config.json is transformers'
EXPORTED, SUPERSEDED = "exported.json", "superseded-{number}.zip"
START, REFERENCE = "start.safetensors", "reference.safetensors"
UNSAVED = ".unsaved"  # there from the start of a run until its first checkpoint
EVENTS = "events.out.tfevents.*"
JOURNAL_FILES = (EVENTS, ACTIONS.format(rank="*"), EPISODES)
RUN_FILES = (
    *("config.json", "checkpoints", START, REFERENCE, ADVANTAGES, METRICS),
    *(HPARAMS, TRACKER_ID.format(tracker="*"), TRACKER_SENT.format(tracker="*"), *JOURNAL_FILES),
)
WRITTEN_IN_PLACE = ("checkpoints", "wandb", LOCK, METRICS, *JOURNAL_FILES)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """In the order of the patterns. Unlike `glob`, it finds links that lead nowhere."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def check_free(run_dir: Path) -> None:
    """Refuse a folder that holds a run, or that cannot be written."""
    check_writable(run_dir)
    if found := matching(run_dir, RUN_FILES):
        raise InputError(
            f"{run_dir} already holds a run ({found[0].name}), and a run is never overwritten. "
            "Choose another folder, or continue it with ppo-gym resume."
        )


def check_empty(folder: Path) -> None:
    check_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        other = ", or continue it with ppo-gym resume" if (folder / STAGE_RUN).is_dir() else ""
        raise InputError(
            f"{folder} is not empty, and nothing is overwritten. Name a new folder{other}."
        )


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        problem = "is not writable" if nearest.is_dir() else "is a file"
        raise InputError(f"Cannot write to {folder}: {nearest} {problem}. Choose another folder.")


def check_new_file(path: str | os.PathLike, flag: str, suffixes: tuple[str, ...]) -> Path:
    """Refuse a file that exists, that cannot be written, or that is of another kind."""
    path = user_path(path)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} writes {' or '.join(suffixes)}, not {path.name}. Rename it.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and nothing is overwritten. Give {flag} a new name.")
    check_writable(path.parent)
    return path
