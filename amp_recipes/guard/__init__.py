"""The engine, with no framework in it, and the guard for a plain loop."""
