"""The deployable whole: networks, detectors and calibration."""
