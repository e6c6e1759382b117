"""A scenario as a Docker Compose project. See docs/compose.md.

`project` writes one. `setup` and `services` are what runs inside its containers.
"""
