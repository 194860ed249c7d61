# Stock Lightning.
_target_: null
