"""Watching fusion in production, for the service and for SGLang's own server alike.

metrics.py has the Prometheus metrics, audits.py compares sampled answers with a full prefill, controller.py
tunes the default ratio from those audits, and rollout.py decides which conversations are fused.
"""
