"""What a run is for: one folder for each task."""
