"""What was said, in one shape, whichever provider or framework wrote it down."""
