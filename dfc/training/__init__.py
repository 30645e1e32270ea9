"""What a Trainer is set up with: checkpoints, resuming, signals, tracking and progress."""
