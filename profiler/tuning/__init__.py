"""MetaSchedule's search, with the predictor as its cost model and the profiler as its runner."""
