"""The OpenAI-compatible service. Its routes are public, but its modules are internal to QCFuse.

app.py builds the app, and service.py holds what the routes share. A chat passes through middleware.py, is
validated by schemas.py, becomes a `Query` in queries.py, runs in chat.py, and is formatted by chat_reply.py
or responses_reply.py. shadow.py follows up exact answers during a rollout. documents.py and search.py are the
other routes, errors.py words the errors, and compile_grammar.py is a subprocess that validates grammars.
"""
