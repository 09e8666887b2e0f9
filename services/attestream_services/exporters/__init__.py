"""The ledger in other tools' formats. `docs/export.md` is the manual.

Each format is a pure writer that takes one item at a time, so that no export has to fit in memory.
"""
