"""Real hardware in a fleet. See docs/devices.md."""
