"""Which part each image belongs to: a pure function of the data and the seed."""
