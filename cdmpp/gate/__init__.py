"""`cdmpp check`: cases, their baseline, the verdicts, and the files that CI systems read."""
