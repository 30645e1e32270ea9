"""A run's features in, its tables out: extract, score, tabulate."""
