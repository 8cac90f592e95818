"""`RowStore`: the rows of a `TrainState` that do not fit on its devices."""
