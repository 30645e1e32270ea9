"""What every layer needs: files, locks, locations, devices and progress bars."""
