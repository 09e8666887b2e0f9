"""Holds: runs of which nothing may be erased, by request or by age."""
