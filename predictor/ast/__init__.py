"""From a scheduled program to CDMPP's compact AST."""
