"""The OpenAI-compatible service. Internal to QCFuse: its routes are public, its modules are not."""
