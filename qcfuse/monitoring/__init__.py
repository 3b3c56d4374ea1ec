"""Metrics and audits, for the service and for SGLang's own server alike."""
