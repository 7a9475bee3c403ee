"""From a model file to a timeline: load, fuse, lower, schedule, price, replay."""
