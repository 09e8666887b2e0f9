"""Webhooks: what they are, where they may point, and what they are told. None of it is in the log."""
