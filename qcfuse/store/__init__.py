"""A store's folder and databases, the passages that can be found, and removing them."""
