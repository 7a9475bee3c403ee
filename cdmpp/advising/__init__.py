"""What would make a model quicker on a device. Each change is made to the case or the graph, and estimated again."""
