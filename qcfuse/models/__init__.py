"""Models: `spec.py` finds their files, `architecture.py` reads their configs, `embedder.py` embeds text."""
