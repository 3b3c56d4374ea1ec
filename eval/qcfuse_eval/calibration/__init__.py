"""`qcfuse calibrate`: a model's correction, critical layer and ratio."""
