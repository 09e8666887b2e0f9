"""Where a trace file lies. Whatever a producer sends, the path stays under the trace root."""

import re
import unicodedata

SUFFIX = ".trace.md"
DEFAULT_FOLDER = "runs"
MAX_LABEL_BYTES = 120

_MAX_FOLDER_LEVELS = 8
_MAX_PIECE_BYTES = 100
_MAX_SLUG_CHARS = 60
_LABEL = re.compile(r"[0-9]{1,9}(?:-[0-9]{1,9})*")
_DEVICE = re.compile(r"(?:con|prn|aux|nul|com[0-9]|lpt[0-9])(?:\..*)?", re.IGNORECASE)


def is_label(text: str) -> bool:
    return len(text) <= MAX_LABEL_BYTES and bool(_LABEL.fullmatch(text))


def safe_folder(folder: str | None) -> str:
    """A relative path with no `..`, no hidden folder, and nothing that a common file system refuses."""
    pieces = map(_safe_piece, re.split(r"[/\\]", unicodedata.normalize("NFC", folder or "")))
    return "/".join([piece for piece in pieces if piece][:_MAX_FOLDER_LEVELS]) or DEFAULT_FOLDER


def _safe_piece(piece: str) -> str:
    text = "".join(char if char.isprintable() and char not in '<>:"|?*' else "_" for char in piece)
    text = text.strip(". ").encode()[:_MAX_PIECE_BYTES].decode(errors="ignore").strip(". ")
    if text.lower().endswith(SUFFIX):  # it would take the place of a file
        return f"{text}_"
    return f"_{text}" if _DEVICE.fullmatch(text) else text


def slug(name: str | None) -> str:
    plain = unicodedata.normalize("NFKD", re.sub(r"\([^()]*\)", "", name or ""))
    text = re.sub(r"[^A-Za-z0-9]+", "-", plain).strip("-").lower()[:_MAX_SLUG_CHARS].rstrip("-")
    # Leading digits would read as one more level of the label.
    return f"run-{text}" if text.partition("-")[0].isdigit() else text or "traceable"


def trace_path(namespace: str, folder: str, label: str, name: str | None) -> str:
    """Relative to the home. `folder` has been through `safe_folder`."""
    return f"traces/{namespace}/{folder}/{label}-{slug(name)}{SUFFIX}"
