"""The protocol (docs/reference/protocol.md), and its limits. Input that exceeds one is refused."""

MAX_MACHINES = 50_000
MAX_ARMS = 1_000
MAX_ROUNDS = 1_000_000_000  # below 2³⁰, so a round is a small integer in MicroPython
MAX_BATCH = 8_192  # rounds in one request, and so between two checks
MAX_NAME_CHARS = 100
MAX_MEMO_CHARS = 32_768
MAX_PAYLOAD_BYTES = 512 * 1024  # a full batch's reply fits with room to spare
MAX_SLEEP_S = 7 * 86_400  # in milliseconds, a small integer in MicroPython
MAX_KEEPALIVE_S = 120  # of a device

RETRY_S = 2.0  # the longest that a device may wait between two tries to connect
LOGIN_S = 30.0  # and for the answer to its login, unless its keepalive is longer
HEARTBEAT_S = 10.0  # the longest that an agent leaves a machine of its run without a message
