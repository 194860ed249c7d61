# One process for each GPU, or two on a CPU.
defaults:
  - single

strategy: ddp
devices: auto
num_nodes: 1
