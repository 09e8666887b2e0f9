"""The rules of the ledger, as pure functions: no broker, disk or clock.

The stored entry, the events and the subjects are public, and `docs/` describes them.
These modules are not: programs import from `attestream`.
"""
