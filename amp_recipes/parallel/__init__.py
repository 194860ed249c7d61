"""How the processes of a run share their gradients."""
