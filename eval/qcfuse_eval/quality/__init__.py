"""`qcfuse eval`: comparing each method's answers with those of a full prefill.

`evaluate` is the entry point. `variants` says what is compared, `trials` asks the questions, and `journal`
saves each trial. `scores` grades answers, `summary` aggregates them, and `report` writes the files. `explain`
examines one answer, and `calibration` lets `qcfuse calibrate` run trials.
"""
