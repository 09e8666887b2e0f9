"""The ledger service: decides on each event, chains it, and appends it to the log."""
