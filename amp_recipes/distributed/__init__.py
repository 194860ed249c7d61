"""Keep the ranks of DDP and FSDP2 in step through a failure."""
