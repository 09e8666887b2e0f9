"""Research proposals, their verdicts, and the items that a decision makes of them."""
