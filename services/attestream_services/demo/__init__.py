"""Scripted agents for `attestream up --demo`. They use the public SDK, and no real model or tool."""
