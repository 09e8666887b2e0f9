"""The ledger as tools for models. Only `server` and `http` import the `mcp` package, which loads slowly."""
