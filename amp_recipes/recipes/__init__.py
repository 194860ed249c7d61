"""The models, data and simulated faults that `conf/` names, and the command line."""
