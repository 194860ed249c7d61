"""What a run is made of, whichever step it is in: its host, options, record, precision and journal."""
