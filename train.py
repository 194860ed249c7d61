"""Run a recipe: ``python train.py +recipe=vgg_frcnn``. With no arguments, list them."""

from amp_recipes.recipes.cli import main

if __name__ == "__main__":
    main()
