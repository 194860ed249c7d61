"""Follow every op of a run, to find where a value was made."""
