"""The parts of `attestream.research`."""
