"""The file that `banditfleet enroll` writes: all that one device needs to reach its broker."""

import ssl
from pathlib import Path
from typing import Self
from urllib.parse import quote

from pydantic import BaseModel, Field, field_validator

from banditfleet_core.errors import InputError
from banditfleet_core.files import replacing

_MAX_BYTES = 64 * 1024


class DeviceFile(BaseModel, frozen=True):
    """Its keys are the arguments of the MicroPython file's `serve`."""

    id: str
    fleet: str
    host: str
    port: int
    password: str = Field(repr=False)
    ca: str | None = None
    """The authority's certificate, as PEM."""
    no_tls: bool = False

    @field_validator("ca")
    @classmethod
    def _is_certificate(cls, ca: str | None) -> str | None:
        if ca is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca)
        return ca

    @property
    def url(self) -> str:
        return f"{'mqtt' if self.no_tls else 'mqtts'}://{host_and_port(self.host, self.port)}"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls.model_validate_json(file.read(_MAX_BYTES))
        except (ValueError, TypeError, ssl.SSLError):  # pydantic's message would quote the password
            raise InputError(
                f"{path} is not a device file. Write one with `banditfleet enroll ID`."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read the device file {path}: {error.strerror}.") from None

    def write(self, path: Path) -> None:
        """Only its owner can read it. It replaces an earlier device file, and no other file."""
        try:
            if path.exists():
                self.read(path)
            with replacing(path) as draft:
                draft.touch(mode=0o600)
                text = self.model_dump_json(indent=2, exclude_defaults=True)
                draft.write_text(f"{text}\n", encoding="utf-8")
        except InputError:
            raise InputError(f"{path} exists, and is no device file. Give a new --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def device_file_name(id: str) -> str:
    return f"{quote(id, safe='')}.json"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
