"""Schedules as MetaSchedule's traces."""
