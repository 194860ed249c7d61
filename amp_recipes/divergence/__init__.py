"""Tell when the loss has diverged, and roll the run back by many updates."""
