"""The scheduled programs that the predictor scores, and the cache of their compact ASTs."""
