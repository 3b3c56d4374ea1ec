"""The engines, which run their own model code under fusion. Internal to QCFuse."""
