"""The machines: policies, noise models, reward sources and the service that answers requests."""
