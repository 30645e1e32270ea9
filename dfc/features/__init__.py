"""The one way from images to features: encoders, their two drivers, and the storage of what they give."""
