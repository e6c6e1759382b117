"""Decodes what machines send, with a shortcut for a plain and valid reply.

Msgspec reads a reply in half of pydantic's time, into a smaller object. Its rules are made from the
reply's JSON Schema, so the protocol is still defined once. Whatever it refuses goes to pydantic,
which has the last word and says what is wrong.
"""

import operator
from collections.abc import Callable
from functools import reduce
from importlib.util import find_spec
from typing import Annotated, Any, Literal, TypeGuard

from banditfleet_core.protocol import MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.messages import Answer, Decoder, Presence, Reply

Decode = Callable[[bytes], Presence | Answer]

_TYPES = {"integer": int, "number": float, "string": str, "null": None}
_LIMITS = {  # from JSON Schema's words to msgspec's
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMaximum": "lt",
    "maxLength": "max_length",
    "maxItems": "max_length",
    "pattern": "pattern",
}
_NO_LIMITS = {"type", "items", "title", "description", "default"}


def report_decoder(answer: type[Answer]) -> Decode:
    """For presences and this kind of answer. It raises `MessageError`, as any `Decoder` does.

    A reply may come as an object that only has the fields of a `Reply`, so test it with `is_reply`.
    """
    decode: Decode = Decoder.of(Presence, answer)
    if answer is not Reply or not find_spec("msgspec"):  # a 32-bit Raspberry Pi has none
        return decode
    decode_plain_reply = _plain_reply_decoder()

    def decode_quickly(payload: bytes) -> Presence | Answer:
        try:
            if len(payload) <= MAX_PAYLOAD_BYTES:
                return decode_plain_reply(payload)
        except ValueError:
            pass
        return decode(payload)

    return decode_quickly


def is_reply(answer: Answer | None) -> TypeGuard[Reply]:
    return getattr(answer, "type", None) == "reply"


def _plain_reply_decoder() -> Callable[[bytes], Reply]:
    import msgspec

    schema = Reply.model_json_schema()
    required = {"v", "type", *schema["required"]}
    fields: list[Any] = [
        (name, _type_of(field)) if name in required else (name, _type_of(field), field["default"])
        for name, field in schema["properties"].items()
    ]
    struct = msgspec.defstruct("Reply", fields, kw_only=True, forbid_unknown_fields=True, gc=False)
    decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(struct)
    return decoder.decode


def _type_of(schema: dict[str, Any]) -> Any:
    """Raises `KeyError` for a keyword that it does not know, so that no rule is ever left out."""
    from msgspec import Meta

    if "const" in schema:
        return Literal[schema["const"]]
    if "anyOf" in schema:
        return reduce(operator.or_, map(_type_of, schema["anyOf"]))
    limits = {_LIMITS[word]: limit for word, limit in schema.items() if word not in _NO_LIMITS}
    if "pattern" in limits:  # Python's $ would allow a last line break
        limits["pattern"] = limits["pattern"].replace("$", r"\Z")
    sequence: Any = list
    kind = sequence[_type_of(schema["items"])] if "items" in schema else _TYPES[schema["type"]]
    return Annotated[kind, Meta(**limits)] if limits else kind
