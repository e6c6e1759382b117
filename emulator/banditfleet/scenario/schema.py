"""The JSON Schema that gives editors completion and checks for scenario files."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from banditfleet.scenario.keys import CovertKeys, FleetKeys


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and its language servers read draft 7."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        result = super().tuple_schema(schema)
        if "prefixItems" in result:
            result["items"] = result.pop("prefixItems")
        return result

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = TypeAdapter(FleetKeys | CovertKeys).json_schema(
        ref_template="#/definitions/{model}", schema_generator=_ForToml
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "banditfleet scenario",
        "anyOf": schema["anyOf"],
        "definitions": schema["$defs"],
    }
