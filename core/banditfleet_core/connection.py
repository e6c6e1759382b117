"""One MQTT connection, and what to tell a user when it cannot be made."""

import asyncio
import contextlib
import logging
import secrets
import socket
import ssl
from collections.abc import Callable
from typing import Any

import aiomqtt
from aiomqtt.exceptions import MqttConnectError
from paho.mqtt.client import MQTTMessage

from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import InputError
from banditfleet_core.limits import MAX_MACHINES

KEEPALIVE_S = 15
TIMEOUT_S = 5

# Paho logs each packet, and each failure that `explain` reports better.
_SILENT = logging.Logger("paho", logging.CRITICAL)


class HungUpError(aiomqtt.MqttError):
    """The other end took the connection and closed it without an answer."""


class Connection(aiomqtt.Client):
    """A client that neither waits for acknowledgements nor queues what it receives.

    Requests are repeated until they are answered, so an acknowledgement tells the sender nothing,
    and aiomqtt would wait out a whole timeout for one from a broker that has died.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        deliver: Callable[[str, bytes], None],
        will: tuple[str, bytes] | None,
    ) -> None:
        self.login = endpoint.find_login()
        self.subscribing = False  # until the broker has acknowledged the last `listen`
        self._deliver = deliver
        super().__init__(
            endpoint.host,
            endpoint.port,
            username=self.login.username if self.login else None,
            password=self.login.password if self.login else None,
            # Never the machine's id, or two devices given one id would evict each other for ever.
            identifier=f"bf{secrets.token_hex(10)}",
            clean_session=True,
            will=aiomqtt.Will(*will, qos=1) if will else None,
            keepalive=KEEPALIVE_S,
            timeout=TIMEOUT_S,
            tls_context=_tls_context(endpoint),
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            max_inflight_messages=0,
            max_queued_outgoing_messages=3 * MAX_MACHINES,
            logger=_SILENT,
        )

    def post(self, topic: str, payload: bytes) -> None:
        self._client.publish(topic, payload, qos=1)

    def listen(self, topic: str, *, wanted: bool) -> None:
        if wanted:
            self.subscribing = True
            self._client.subscribe(topic, qos=1)
        else:
            self._client.unsubscribe(topic)

    async def lost(self) -> None:
        """Wait until the connection breaks."""
        await asyncio.wait([self._disconnected])

    def abort(self) -> None:
        """Break the connection as a network does, with no goodbye to the broker."""
        if isinstance(sock := self._client.socket(), socket.socket):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _on_message(self, client: Any, userdata: Any, message: MQTTMessage) -> None:
        if not message.retain:  # nothing in the protocol is retained, so it is a leftover
            self._deliver(message.topic, bytes(message.payload))

    def _on_subscribe(self, *args: Any, **kwargs: Any) -> None:
        self.subscribing = False
        super()._on_subscribe(*args, **kwargs)

    def _on_disconnect(self, *args: Any, **kwargs: Any) -> None:
        if self._connected.done():
            if not self._connected.cancelled():
                super()._on_disconnect(*args, **kwargs)
        elif not self._disconnected.done():
            self._connected.set_exception(HungUpError())
        for future in self._connected, self._disconnected:
            future.add_done_callback(lambda done: done.cancelled() or done.exception())


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if (tls := endpoint.tls) is None:
        return None
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError as error:
        files = ", ".join(str(file) for file in vars(tls).values() if file)
        raise InputError(f"Cannot use {files} for TLS: {error}. Each must be PEM.") from None
    return context


def explain(error: aiomqtt.MqttError, endpoint: Endpoint, user: str | None) -> tuple[str, bool]:
    """Why connecting failed, and whether the broker refused, so that waiting will not help."""
    broker = f"The broker at {endpoint.url}"
    cause = error.__context__
    if isinstance(error, MqttConnectError) and error.rc != "Server unavailable":
        who = f"the password for {user}" if user else "a login with no password"
        return (
            f"{broker} refused {who} ({error.rc}). "
            "Check BANDITFLEET_USERNAME, and BANDITFLEET_PASSWORD or BANDITFLEET_PASSWORD_FILE."
        ), True
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"{broker} has a certificate that cannot be trusted: {cause.verify_message}. Use the "
            "host name on it, and name its authority's certificate in BANDITFLEET_CA_FILE."
        ), True
    if isinstance(error, HungUpError) or isinstance(cause, ssl.SSLError | ConnectionResetError):
        fix = (
            "If it wants a client certificate, check BANDITFLEET_CERT_FILE and "
            "BANDITFLEET_KEY_FILE. If that port has no TLS, use mqtt://."
            if endpoint.tls
            else "If that port wants TLS, use mqtts://."
        )
        return f"{broker} closed the connection without an answer. {fix}", True
    reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else error
    return f"{broker} cannot be reached ({reason}). Start it, or check the address.", False
