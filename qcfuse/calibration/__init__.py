"""Fitting a model's correction and ranker, and choosing its critical layer and ratio."""
