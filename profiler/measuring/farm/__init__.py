"""Time programs on other machines."""
