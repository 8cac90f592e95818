"""Running transformations on the touched rows, and no formula."""
