"""Small helpers that know nothing of fusion."""
