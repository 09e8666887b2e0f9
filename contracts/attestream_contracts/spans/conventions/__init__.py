"""What a span means, by each convention that frameworks follow. `reading` applies them in turn."""
