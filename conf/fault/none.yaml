# Nothing is simulated.
_target_: null
