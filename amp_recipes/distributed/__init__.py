"""Keep the ranks of DDP, FSDP2 and ZeRO in step through a failure."""
