- id: cdmpp-check
  name: cdmpp check
  description: Fail when a model's estimated latency regresses or is over its budget.
  entry: cdmpp check
  language: python
  # The cases come from cdmpp.toml or pyproject.toml. A baseline, a device or a Relax model can have any name.
  files: (?i)\.(onnx|onnxtxt|relay|py|json|toml)$
  pass_filenames: false
