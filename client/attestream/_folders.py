"""Folders that the SDK makes under the home."""

from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """The home too is for its owner alone: `up` will keep the whole ledger in it."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
