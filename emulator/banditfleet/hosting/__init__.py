"""From a plan to a running service. Each service is handed its own settings and nothing more."""
