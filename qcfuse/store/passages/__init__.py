"""The passages that can be found inside a prompt, and how runs of their tokens are recognised."""
