"""Finding cached passages in a prompt that the caller wrote, and learning new ones from traffic."""
