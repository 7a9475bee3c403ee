"""TVM schedules: Ansor steps, MetaSchedule traces, and the candidates that an estimate picks from."""
