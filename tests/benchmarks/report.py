"""The figures as Markdown, or as JSON."""

import json
import math
from statistics import median

HEADS = ("Row", "What", "attestream", "Beside", "Baseline", "Ratio", "Target", "Reached")


def number(value):
    """Three significant digits."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{round(value, decimals):,.{max(0, decimals)}f}"


def _with_unit(text, unit):
    return f"{text}{unit}" if unit in ("x", "/s") else f"{text} {unit}"


def _spread(samples, unit):
    if not samples:
        return ""
    middle = _with_unit(number(median(samples)), unit)
    return f"{middle} ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else middle


def _target(figure):
    if not (target := figure.target):
        return ""
    bound = _with_unit(f"{target.bound:g}", "x" if target.of_ratio else figure.unit)
    return f"at most {bound}" if target.at_most else bound


def row(figure):
    cells = (
        f"`{figure.name}`",
        figure.what,
        _spread(figure.ours, figure.unit),
        figure.beside,
        _spread(figure.theirs, figure.unit) or ("skipped" if figure.beside else ""),
        _spread(figure.ratios, "x"),
        _target(figure),
        {True: "yes", False: "**no**", None: "unknown" if figure.target else ""}[figure.reached],
    )
    return f"| {' | '.join(cells)} |"


def as_markdown(figures, setting):
    table = [f"| {' | '.join(HEADS)} |", "|---" * len(HEADS) + "|", *map(row, figures)]
    notes = [f"- `{figure.name}`: {' '.join(figure.notes)}" for figure in figures if figure.notes]
    facts = [f"- {name.capitalize()}: {value}" for name, value in setting.items()]
    return "\n\n".join("\n".join(part) for part in (table, notes, facts) if part)


def _summary(samples):
    if not samples:
        return None
    return {"median": median(samples), "min": min(samples), "max": max(samples), "samples": samples}


def as_json(figures, setting):
    rows = [
        {
            "name": figure.name,
            "what": figure.what,
            "unit": figure.unit,
            "ours": _summary(figure.ours),
            "beside": figure.beside or None,
            "baseline": _summary(figure.theirs),
            "ratio": _summary(figure.ratios),
            "target": figure.target and figure.target._asdict(),
            "reached": figure.reached,
            "notes": figure.notes,
        }
        for figure in figures
    ]
    return json.dumps({"figures": rows, **setting}, indent=1)
