"""`cdmpp rank`: models on devices, in order."""
