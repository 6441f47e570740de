"""What a run leaves behind, on disk and on screen."""
