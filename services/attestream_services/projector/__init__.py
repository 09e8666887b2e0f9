"""The host that runs any projection as a service."""
