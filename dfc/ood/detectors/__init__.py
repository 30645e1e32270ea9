"""One detector to a file. A higher score always means more out-of-distribution."""
