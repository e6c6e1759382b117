"""Many simulated runs, over seeds and settings, of any task. See docs/reference/sweeps.md."""
