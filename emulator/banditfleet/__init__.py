"""A sensor-network emulator: bandit machines, an agent that excludes faulty ones, real MQTT."""
