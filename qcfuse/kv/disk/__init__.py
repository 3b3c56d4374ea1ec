"""The local disk as a `Backend`: files, and a ledger that holds them to a budget."""
