"""The click commands. Each parses its flags, calls one library function and prints."""
