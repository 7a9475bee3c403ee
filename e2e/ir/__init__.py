"""The graph, its operators and its tasks: what every stage passes to the next."""
