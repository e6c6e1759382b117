"""Why a connection failed, and what the user can do about it."""

import ssl
from dataclasses import replace

from paho.mqtt.client import WebsocketConnectionError

from banditfleet_core.mqtt.connection import Connection, DeniedError, HungUpError, RefusedError
from banditfleet_core.mqtt.endpoint import ANY_CLIENT_ID, WEBSOCKET_PATH, Endpoint, Tls
from banditfleet_core.protocol.topics import MACHINE_USER_PREFIX

_USUAL_SUBSCRIPTIONS = 10  # the lowest known limit for a connection, which is EMQX Serverless'


def explain(error: OSError, endpoint: Endpoint, user: str | None) -> str:
    """What went wrong in `Connection.open`, and how to fix it."""
    if isinstance(error, DeniedError):
        problem = (
            f"denies this login the topic {error}. "
            "Allow it in the broker's access list, or log in as its owner."
        )
    elif isinstance(error, ssl.SSLCertVerificationError):
        problem = (
            f"has a certificate that cannot be trusted: {error.verify_message.rstrip('.')}. "
            f"{_certificate_fix(error.verify_code)}"
        )
    elif hung_up(error):
        problem = f"closed the connection without an answer. {_hang_up_fix(endpoint)}"
    elif is_refusal(error):
        problem = _refused_login(str(error), endpoint, user)
    else:
        problem = f"cannot be reached ({error.strerror or error}). Start it, or check the address."
    return f"The broker at {endpoint.url} {problem}"


def subscription_limit(count: int) -> str:
    """A sentence to add if subscribing to this many topics has failed, or nothing."""
    if count <= _USUAL_SUBSCRIPTIONS:
        return ""
    return (
        f" It may also limit a connection's subscriptions, and this one asks for {count}. "
        "A wildcard counts as one."
    )


def is_refusal(error: OSError) -> bool:
    """Whether the broker is there and turned this client away, so that waiting will not help."""
    if isinstance(error, RefusedError):
        return str(error) != "Server unavailable"
    return isinstance(error, DeniedError | ssl.SSLCertVerificationError) or hung_up(error)


def hung_up(error: OSError) -> bool:
    """Whether the other end closed the connection, or answered in another protocol."""
    kinds = HungUpError, ConnectionResetError, ssl.SSLError, WebsocketConnectionError
    return isinstance(error, kinds) and not isinstance(error, ssl.SSLCertVerificationError)


async def wrong_scheme(endpoint: Endpoint) -> str | None:
    """If a port that hangs up answers under another scheme, say so. No password is sent."""
    anonymous = replace(endpoint, login=None, local_user=None, client_id=ANY_CLIENT_ID)
    said = f"The broker at {endpoint.url} closed the connection without an answer. That port speaks"
    for path in None, endpoint.websocket_path or WEBSOCKET_PATH:
        for tls in None, endpoint.tls or Tls():
            other = replace(anonymous, tls=tls, websocket_path=path)
            if other.scheme == endpoint.scheme:
                continue
            error = await _try_to_connect(other)
            if error is None or isinstance(error, RefusedError):
                speaks = f"{'WebSockets' if path else 'MQTT'} {'with' if tls else 'without'} TLS"
                return f"{said} {speaks}, so use {other.scheme}://."
            if isinstance(error, ssl.SSLCertVerificationError) and not endpoint.tls:
                return f"{said} TLS, so use {endpoint.scheme}s://."
    return None


async def _try_to_connect(endpoint: Endpoint) -> OSError | None:
    connection = Connection(endpoint, deliver=lambda topic, payload: None)
    try:
        await connection.open([])
    except OSError as error:
        return error
    await connection.close()
    return None


def _hang_up_fix(endpoint: Endpoint) -> str:
    fix = "Its log should say why."
    if endpoint.websocket_path:
        fix += f" Check the path, {endpoint.websocket_path}."
    if endpoint.tls:
        fix += (
            " If it wants a client certificate, check BANDITFLEET_CERT_FILE and "
            "BANDITFLEET_KEY_FILE."
        )
    return fix


def _refused_login(reason: str, endpoint: Endpoint, user: str | None) -> str:
    if reason == "Unsupported protocol version":
        return "does not accept MQTT 3.1.1, which banditfleet speaks. Allow that version on it."
    if reason == "Client identifier not valid":  # also Mosquitto's answer to a long keepalive
        return (
            f"refused the client id {endpoint.client_id} or the keepalive of "
            f"{endpoint.keepalive_s} s. Set BANDITFLEET_CLIENT_ID or BANDITFLEET_KEEPALIVE_S to "
            "what it allows."
        )
    who = f"the password for {user}" if user else "a login with no password"
    fix = "Check BANDITFLEET_USERNAME, and BANDITFLEET_PASSWORD or BANDITFLEET_PASSWORD_FILE."
    if endpoint.tls and endpoint.tls.ca:  # only a device file gives that
        fix = "Enroll the device again, and check that the scenario has its id."
    elif user and user.startswith(MACHINE_USER_PREFIX):
        fix += (
            " A device that was renewed or removed from its run must be enrolled again."
            " Mosquitto also refuses a machine that is not in the fleet."
        )
    if reason == "Not authorized":
        fix += (
            " A broker that admits only some client ids says the same: see BANDITFLEET_CLIENT_ID."
        )
    return f"refused {who} ({reason}). {fix}"


def _certificate_fix(code: int) -> str:
    """`code` is one of OpenSSL's X509_V_ERR_ numbers."""
    if code in (62, 64):  # the host's name or address is not on the certificate
        return (
            "Use a host name that is on it. For a broker of banditfleet's, enroll the device with "
            "this URL in --broker, and restart the broker."
        )
    if code in (9, 10):  # not yet valid, or expired
        return "Check this computer's clock, and the certificate's dates."
    if 78 <= code <= 94:  # the checks of X509_V_FLAG_X509_STRICT
        return (
            "From 3.13 on, Python refuses certificates that lack the extensions of RFC 5280. "
            "Make them again, by the recipe under Certificates in docs/guides/brokers.md."
        )
    return "Name its authority's certificate in BANDITFLEET_CA_FILE, or use a new device file."
