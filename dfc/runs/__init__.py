"""The run folder: the one place that knows its files, its identities and its versions."""
