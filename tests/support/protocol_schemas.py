"""The protocol's JSON Schemas. `python -m tests.support.protocol_schemas` publishes them."""

import json
from pathlib import Path

from banditfleet_core.protocol import messages, status

FOLDER = Path(__file__).parents[2] / "docs" / "schemas"

MESSAGES = {
    model.model_fields["type"].default: model
    for model in [*vars(messages).values(), *vars(status).values()]
    if isinstance(model, type) and "type" in getattr(model, "model_fields", ())
}


def schema_of(kind):
    schema = MESSAGES[kind].model_json_schema()
    # The models fill these two in for a sender, and the decoder insists on them.
    schema["required"] = ["v", "type", *schema["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def published(kind):
    return json.loads((FOLDER / f"{kind}.json").read_text(encoding="utf-8"))


if __name__ == "__main__":
    for kind in MESSAGES:
        text = json.dumps(schema_of(kind), indent=2, ensure_ascii=False)
        (FOLDER / f"{kind}.json").write_text(text + "\n", encoding="utf-8")
