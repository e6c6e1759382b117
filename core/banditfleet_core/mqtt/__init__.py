"""Reaching a broker: its address, the login, and a link that reconnects by itself."""
