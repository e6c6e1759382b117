"""A sensor-network emulator: bandit machines, an agent that excludes faulty ones, real MQTT.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a sensor or a
`--help` loads only what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
