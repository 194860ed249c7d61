"""Work on bare tensors and modules, which knows nothing of a guard."""
