"""Each adapter turns the steps of one framework into work for the engine."""
