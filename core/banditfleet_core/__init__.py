"""What both ends share: messages, topics, the MQTT link, indices, intervals and streams."""
