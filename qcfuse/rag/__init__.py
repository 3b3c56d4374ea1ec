"""Indexing and searching the user's documents. Fusion does not depend on this package.

Start at corpus.py, which drives the rest. files.py finds and decodes files, readers/ extracts their text, and
chunker.py splits it. catalogue.py stores the chunks, and catalogue_check.py verifies and repairs its tables.
retriever.py searches the chunks, and sampling.py draws some of them for calibration.
"""
