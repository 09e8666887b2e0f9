"""attestream: a flight recorder for AI agents."""
