"""Why a connection failed, and what the user can do about it."""

import ssl
from dataclasses import replace

import aiomqtt
from aiomqtt.exceptions import MqttConnectError
from paho.mqtt.client import WebsocketConnectionError

from banditfleet_core.mqtt.connection import Connection, HungUpError
from banditfleet_core.mqtt.endpoint import ANY_CLIENT_ID, WEBSOCKET_PATH, Endpoint, Tls
from banditfleet_core.protocol.topics import MACHINE_USER_PREFIX


def explain(error: aiomqtt.MqttError, endpoint: Endpoint, user: str | None) -> tuple[str, bool]:
    """Why connecting failed, and whether the broker refused, so that waiting will not help."""
    broker = f"The broker at {endpoint.url}"
    cause = error.__context__
    if isinstance(error, MqttConnectError) and error.rc != "Server unavailable":
        return f"{broker} {_refusal(error, endpoint, user)}", True
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"{broker} has a certificate that cannot be trusted: "
            f"{cause.verify_message.rstrip('.')}. {_certificate_fix(cause.verify_code)}"
        ), True
    if hung_up(error):
        fixes = ["Its log should say why."]
        if endpoint.websocket_path:
            fixes.append(f"Check the path, {endpoint.websocket_path}.")
        if endpoint.tls:
            fixes.append(
                "If it wants a client certificate, check BANDITFLEET_CERT_FILE and "
                "BANDITFLEET_KEY_FILE."
            )
        return f"{broker} closed the connection without an answer. {' '.join(fixes)}", True
    reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else error
    return f"{broker} cannot be reached ({reason}). Start it, or check the address.", False


def hung_up(error: aiomqtt.MqttError) -> bool:
    cause = error.__context__
    return isinstance(error, HungUpError) or (
        isinstance(cause, ssl.SSLError | ConnectionResetError | WebsocketConnectionError)
        and not isinstance(cause, ssl.SSLCertVerificationError)
    )


async def wrong_scheme(endpoint: Endpoint) -> str | None:
    """If a port that hangs up answers under another scheme, say so. No password is sent."""
    stranger = replace(endpoint.anonymous(), client_id=ANY_CLIENT_ID)
    said = f"The broker at {endpoint.url} closed the connection without an answer. That port speaks"
    for path in None, endpoint.websocket_path or WEBSOCKET_PATH:
        for tls in None, endpoint.tls or Tls():
            other = replace(stranger, tls=tls, websocket_path=path)
            if other.scheme == endpoint.scheme:
                continue
            error = await _attempt(other)
            if error is None or isinstance(error, MqttConnectError):
                speaks = f"{'WebSockets' if path else 'MQTT'} {'with' if tls else 'without'} TLS"
                return f"{said} {speaks}, so use {other.scheme}://."
            if isinstance(error.__context__, ssl.SSLCertVerificationError) and not endpoint.tls:
                return f"{said} TLS, so use {endpoint.scheme}s://."
    return None


async def _attempt(endpoint: Endpoint) -> aiomqtt.MqttError | None:
    connection = Connection(endpoint, lambda topic, payload: None, will=None)
    try:
        async with connection:
            return None
    except aiomqtt.MqttError as error:
        return error
    finally:
        connection.abort()


def _refusal(error: MqttConnectError, endpoint: Endpoint, user: str | None) -> str:
    if error.rc == "Unsupported protocol version":
        return "does not accept MQTT 3.1.1, which banditfleet speaks. Allow that version on it."
    if error.rc == "Client identifier not valid":  # also Mosquitto's answer to a long keepalive
        return (
            f"refused the client id {endpoint.client_id} or the keepalive of "
            f"{endpoint.keepalive_s} s. Set BANDITFLEET_CLIENT_ID or BANDITFLEET_KEEPALIVE_S to "
            "what it allows."
        )
    who = f"the password for {user}" if user else "a login with no password"
    fix = "Check BANDITFLEET_USERNAME, and BANDITFLEET_PASSWORD or BANDITFLEET_PASSWORD_FILE."
    if endpoint.tls and endpoint.tls.ca:
        fix = "Enroll the device again, and check that the scenario has its id."
    elif user and user.startswith(MACHINE_USER_PREFIX):
        fix += " Mosquitto also refuses a machine that is not in the fleet."
    if error.rc == "Not authorized":
        fix += (
            " A broker that admits only some client ids says the same: see BANDITFLEET_CLIENT_ID."
        )
    return f"refused {who} ({error.rc}). {fix}"


def _certificate_fix(code: int) -> str:
    """`code` is one of OpenSSL's X509_V_ERR_ numbers."""
    if code in (62, 64):  # the host's name, or its address
        return (
            "Use a host name that is on it. For a broker of banditfleet's, enroll the device with "
            "this URL in --broker, and restart the broker."
        )
    if code in (9, 10):  # not yet valid, or expired
        return "Check this computer's clock, and the certificate's dates."
    if 78 <= code <= 94:  # the checks of X509_V_FLAG_X509_STRICT
        return (
            "From 3.13 on, Python refuses certificates that lack the extensions of RFC 5280. "
            "Make them again, by the recipe under Certificates in docs/brokers.md."
        )
    return "Name its authority's certificate in BANDITFLEET_CA_FILE, or use a new device file."
