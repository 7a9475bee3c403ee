"""Schedules as Ansor's steps."""
