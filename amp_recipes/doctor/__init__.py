"""`amp-recipes doctor`: check half precision, and the guard, on this device. `docs/devices.md` is its guide."""
