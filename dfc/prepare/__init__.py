"""From a source of images to its manifest: labels, scenes, splits and flags. It may use the frozen network."""
