"""`amp-recipes run`: guard a program that is not edited. `docs/launcher.md` is its guide."""
