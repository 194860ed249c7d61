# Finds and explains; retries, skips or stops; never changes a module's precision.
_target_: amp_recipes.NonFiniteCheck
patience: null
stop_on_incident: false
replay: true
save_batches: 0
audit_every: null  # null: the default; 0: never
on_divergence: warn  # or stop, roll_back
max_rollbacks: 3
restore_point_dir: null
