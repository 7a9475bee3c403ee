"""Fit and score the formula of `e2e/pricing/in_model.py` on whole-model times."""
