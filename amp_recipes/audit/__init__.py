"""Find results that are finite but wrong: harmful rounding, hidden overflows and stalled averages."""
