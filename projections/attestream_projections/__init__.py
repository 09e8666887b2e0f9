"""Folds of the log into tables and files, and the queries over them. Internal."""
