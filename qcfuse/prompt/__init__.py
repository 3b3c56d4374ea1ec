"""From messages and passages to tokens, and from tokens back to text.

- messages.py validates messages and passages, and builder.py turns them into a `Prompt` (tokens.py).
- user_template.py renders a caller's own Jinja template for the passages and the question.
- look_alikes.py picks the tokens that must be recomputed, with the comparisons in similarity.py.
- matching.py finds the token runs that two texts share, and offsets.py maps tokens to characters.
- grammar.py constrains the answer, and detokenizer.py and tool_calls.py read it as it streams.
"""
