"""From messages and passages to tokens, and from tokens back to text."""
