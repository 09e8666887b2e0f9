"""The monitor: on an auditor's own machine, it follows a log, checks it, and cosigns what holds."""
