"""A private authority, kept in a folder, and the certificate that it signs for a broker.

Devices trust the authority, so the broker's certificate can be signed again when its address
changes. Both have every extension that Python 3.13's strict checks ask for.
"""

import fcntl
from collections.abc import Iterable
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from banditfleet_core.errors import RunError
from banditfleet_core.files import replacing

CA_FILE, CERT_FILE, KEY_FILE = "ca.crt", "broker.crt", "broker.key"
_CA_KEY_FILE = "ca.key"

# A board with no clock boots into 1970, 2000 or 2021. The end date is RFC 5280's "does not expire".
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)

_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "banditfleet authority")])
_BROKER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "banditfleet broker")])
_PEM = serialization.Encoding.PEM


def issue(hosts: Iterable[str], folder: Path) -> bool:
    """Make an authority and a certificate for these hosts, if the folder lacks them. True if so."""
    wanted = {host.encode("idna").decode() for host in hosts}
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # or two commands could each make an authority
            complete = all((folder / name).exists() for name in (CA_FILE, CERT_FILE, KEY_FILE))
            if complete and wanted <= _hosts_on(folder / CERT_FILE):
                return False
            _sign_for(wanted, folder)
            return True
    except OSError as error:
        raise RunError(f"Cannot keep the certificates in {folder}: {error.strerror}.") from None
    except ValueError:
        raise RunError(
            f"A key or certificate in {folder} is damaged. Restore it, or delete that folder and "
            "enroll each device again."
        ) from None


def _hosts_on(path: Path) -> set[str]:
    extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return set(names.get_values_for_type(x509.DNSName))


def _sign_for(hosts: set[str], folder: Path) -> None:
    if not (folder / _CA_KEY_FILE).exists():
        (folder / CA_FILE).unlink(missing_ok=True)
    ca_key, key = _load_or_make_key(folder / _CA_KEY_FILE), _load_or_make_key(folder / KEY_FILE)
    if not (folder / CA_FILE).exists():
        _write(folder / CA_FILE, _signed(_draft(_AUTHORITY, ca_key, is_authority=True), ca_key))
    # An address is also listed as a name, since older Mbed TLS on a board reads only names.
    names: list[x509.GeneralName] = [x509.DNSName(host) for host in sorted(hosts)]
    names += [x509.IPAddress(ip_address(host)) for host in sorted(hosts) if _is_address(host)]
    draft = (
        _draft(_BROKER, key, is_authority=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    _write(folder / CERT_FILE, _signed(draft, ca_key))


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.BasicConstraints(is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _signed(draft: x509.CertificateBuilder, ca_key: ec.EllipticCurvePrivateKey) -> bytes:
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    draft = draft.issuer_name(_AUTHORITY).add_extension(signer, critical=False)
    return draft.sign(ca_key, hashes.SHA256()).public_bytes(_PEM)


def _load_or_make_key(path: Path) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        new = ec.generate_private_key(ec.SECP256R1())
        form = serialization.PrivateFormat.PKCS8
        _write(path, new.private_bytes(_PEM, form, serialization.NoEncryption()), mode=0o600)
    key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError(path)
    return key


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    with replacing(path) as draft:
        draft.touch(mode=mode)
        draft.write_bytes(content)


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
