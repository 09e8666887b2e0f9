"""Answering a run's calls from the record of an earlier one."""
