"""`watch`: logs the readings that sensors publish, and judges the log as it grows.

payloads   finds the sensor's name and its reading in a message
intake     takes those readings within the limits, and says what it leaves out
logbook    the CSV file, which is all of the state, and its latest part in memory
verdicts   what `judge` says of that part
alerts     which changes of status are worth an alert
outlets    the terminal, the published status and the notifications
service    puts all of those on MQTT
"""
