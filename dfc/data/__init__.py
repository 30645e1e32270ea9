"""From downloads and folders to splits and batches of pixels."""
