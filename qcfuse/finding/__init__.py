"""Find mode: finding cached passages in a prompt that the caller wrote, and learning new ones.

Start at `Finder.find` in finder.py. outline.py splits the prompt into messages and sentences, matches.py
matches known passages against it, and learning.py decides which recurring text is a new passage.
"""
