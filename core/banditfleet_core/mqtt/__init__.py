"""Reaching a broker: the address, the login, and a connection that keeps coming back."""
