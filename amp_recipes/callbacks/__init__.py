"""Import paths of the first release. The callbacks are in `integrations/lightning`."""
