"""Answers that have a structure: tool calls and JSON. Transformers parses, and llguidance constrains."""
