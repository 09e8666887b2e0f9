"""Agents that a user has declared in a file, and that a model may run over MCP."""
