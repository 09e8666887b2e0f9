"""The whole system on one machine: getting a broker, and running it with every service."""


class CannotStart(Exception):
    """Something keeps `up` or a service from starting. The message names the cause and the remedy."""
