"""What the agent and the machines share: the protocol, the MQTT link, policies, random streams."""
