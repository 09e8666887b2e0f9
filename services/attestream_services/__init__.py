"""The services, the importers and the command line. Internal."""
