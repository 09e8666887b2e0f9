"""The supervisor: passes cancel requests down a tree of runs, and marks runs whose lease ran out."""
