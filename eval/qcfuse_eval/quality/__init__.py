"""Comparing methods' answers with full prefill's, and calibrating a model."""
