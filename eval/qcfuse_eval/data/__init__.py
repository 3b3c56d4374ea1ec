"""Questions with their passages and answers, for evaluations and benchmarks.

`datasets` loads them by name or path, `formats` parses each public data set's layout, `generated` makes
synthetic tasks, and `sample` locates the sample corpus.
"""
