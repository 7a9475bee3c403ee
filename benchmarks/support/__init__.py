"""What the scripts share. It imports nothing here, since some run on machines that have no cdmpp."""
