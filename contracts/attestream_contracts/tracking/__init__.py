"""Items that are resolved only by an observation that answers them."""
