"""The compiler pass that moves a function of a row behind its lookup."""
