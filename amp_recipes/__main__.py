"""``python -m amp_recipes``, the same as the ``amp-recipes`` command."""

from amp_recipes.command import main

if __name__ == "__main__":
    main()
