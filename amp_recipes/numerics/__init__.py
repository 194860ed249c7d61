"""Plain torch, no Lightning: checks, snapshots, tracing, verdicts, pins, masters and the loss scale."""
