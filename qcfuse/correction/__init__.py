"""What is fitted for each model, so that fewer tokens need recomputing.

`features` describes each cached token, `shift` corrects its KV, and `ranker` scores it. `profile` says what a
model has, `files` reads it from `fitted/` or from a store, and `calibration` makes it.
"""
