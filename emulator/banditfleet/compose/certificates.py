"""A private authority and one certificate for a published broker."""

import subprocess
from ipaddress import ip_address
from pathlib import Path

DAYS = 3650


def issue(host: str, folder: Path) -> None:
    """Write ca.crt, broker.crt and broker.key, unless they are there for this host already."""
    issued_for = folder / "host"
    if issued_for.exists() and issued_for.read_text() == host:
        return
    issued_for.unlink(missing_ok=True)
    _certify(
        folder,
        "ca",
        *("-addext", "basicConstraints=critical,CA:true"),
        *("-addext", "keyUsage=critical,keyCertSign"),
    )
    _certify(
        folder,
        "broker",
        *("-CA", "ca.crt", "-CAkey", "ca.key"),
        *("-addext", "basicConstraints=critical,CA:false"),
        *("-addext", f"subjectAltName={_names(host)}"),
    )
    (folder / "ca.key").unlink()  # so the authority that devices trust can never vouch for another
    issued_for.write_text(host)


def _names(host: str) -> str:
    try:
        # Mbed TLS, on microcontrollers, long matched an address only as if it were a name.
        return f"IP:{ip_address(host)},DNS:{host}"
    except ValueError:
        return f"DNS:{host}"


def _certify(folder: Path, name: str, *options: str) -> None:
    command = [
        *("openssl", "req", "-x509", "-nodes", "-days", str(DAYS)),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-subj", f"/CN=banditfleet {name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"),
    ]
    subprocess.run([*command, *options], cwd=folder, check=True, capture_output=True)
