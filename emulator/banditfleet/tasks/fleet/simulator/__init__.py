"""The compiled simulator, which plays a fleet with no network."""
