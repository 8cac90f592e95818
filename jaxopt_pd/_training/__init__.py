"""`TrainState`, which keeps params, optimizer state and vocabularies in step."""
