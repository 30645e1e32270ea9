"""Each check adds a column or a flag to a manifest, and none drops an image."""
