"""The callbacks. `attachment.py` lists every method of Lightning's that they replace."""
