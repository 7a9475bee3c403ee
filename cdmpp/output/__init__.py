"""Print tables, numbers and plots."""
