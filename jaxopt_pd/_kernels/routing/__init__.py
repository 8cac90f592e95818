"""Reading and writing the rows of a split table on the devices that own them."""
