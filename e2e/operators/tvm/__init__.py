"""The operators of Relay and Relax."""
