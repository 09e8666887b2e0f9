"""Claims: what the notary says is the whole answer to a query, in a form that anyone can recompute."""
