"""Feature values to rows, on the host."""
