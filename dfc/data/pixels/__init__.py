"""From an image to what a network sees: decoding, resizing, storing and augmenting."""
