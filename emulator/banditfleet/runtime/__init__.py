"""Starts a run's broker, agent and machines, as processes or containers, and applies faults."""
