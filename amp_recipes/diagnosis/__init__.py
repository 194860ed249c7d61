"""Find the cause of a failed step by replaying it."""
