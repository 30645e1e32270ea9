"""Published datasets: where each comes from, and fetching it."""
