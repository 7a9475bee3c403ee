"""Compare the estimates of two models."""
