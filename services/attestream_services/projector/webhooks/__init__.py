"""Webhooks. They run beside the lineage projection, from whose runs they read what to tell."""
