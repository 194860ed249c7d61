# The check, plus pinning the culprit to fp32.
defaults:
  - non_finite_check

_target_: amp_recipes.Fp32Fallback
fp32_modules: []  # paths and globs, or a mapping from path to "own" or "all"
max_fp32_share: 1.0
