"""Finding a model, deciding whether fusion can serve it, and what is known of it."""
