"""Starts a broker, an agent and the machines as real processes, and leaves none behind."""
