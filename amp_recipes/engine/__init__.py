"""One session under every host: it runs a batch, checks it, and recovers from a failure."""
