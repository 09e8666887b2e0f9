"""Finding runs by what was said in them. Nothing of a private field enters an index."""
