"""The machines, emulated or real, and the service that answers the agent for them."""
