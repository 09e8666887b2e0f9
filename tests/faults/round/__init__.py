"""The seeded round: a secured cluster under load, its faults, and what is then handed to the checker."""
