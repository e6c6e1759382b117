"""The authority and what it signs, judged by OpenSSL as strictly as Python 3.13 does."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from banditfleet_broker.certificates import issue
from banditfleet_core.errors import RunError


def shake_hands(ca, folder, host):
    client = ssl.create_default_context(cadata=ca)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "broker.crt", folder / "broker.key")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, True)
    for end in ends:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()


@pytest.mark.parametrize("host", ["lab.example", "küche.example", "192.0.2.7", "2001:db8::7"])
def test_a_device_keeps_its_trust_when_the_broker_moves(tmp_path, host):
    assert issue(["old.example"], tmp_path)
    ca = (tmp_path / "ca.crt").read_text()
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        shake_hands(ca, tmp_path, host)
    assert issue([host], tmp_path)
    assert not issue([host], tmp_path)
    shake_hands(ca, tmp_path, host)


def test_commands_that_start_together_make_one_authority_and_keep_its_keys_private(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(issue, [["lab"]] * 4, [tmp_path / "tls"] * 4)) == 1
    assert [key.stat().st_mode & 0o077 for key in tmp_path.glob("tls/*.key")] == [0, 0]


def test_it_holds_on_a_board_whose_clock_was_never_set(tmp_path):
    issue(["lab"], tmp_path)
    [authority] = ssl.create_default_context(cafile=tmp_path / "ca.crt").get_ca_certs()
    assert ssl.cert_time_to_seconds(authority["notBefore"]) == 0


def test_a_damaged_key_is_named_and_not_replaced(tmp_path):
    issue(["lab"], tmp_path)
    (tmp_path / "ca.key").write_text("")
    with pytest.raises(RunError, match="is damaged"):
        issue(["other"], tmp_path)
    assert (tmp_path / "ca.key").read_text() == ""
