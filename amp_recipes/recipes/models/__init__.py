"""One LightningModule for each recipe. None of them knows about the guard."""
