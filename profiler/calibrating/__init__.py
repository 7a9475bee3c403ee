"""Adapt the predictor to a device: choose what to measure, measure it, and learn from it."""
