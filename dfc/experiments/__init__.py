"""Many runs: sweeps, tables, statistics, the report and the W&B workspace."""
