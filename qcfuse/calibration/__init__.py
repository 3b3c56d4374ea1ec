"""Calibration: fitting a model's correction and ranker, and choosing its critical layer and ratio.

`calibrator.py` has the steps, `data.py` makes up the questions for them, and `fit.py` does the fitting.
"""
