"""`Guard` and `diagnose`, which drive a session with no framework."""
