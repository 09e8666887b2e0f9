"""Folders that the SDK makes under the home."""

from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """The home too is for its owner alone: `up` will keep the whole ledger in it."""
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
