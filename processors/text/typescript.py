"""Tool declarations in the TypeScript-like text that Kimi was trained on."""

import json
from typing import Any

Schema = dict[str, Any]

_NUMBER_LIMITS = ("maximum", "minimum")
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_LIMITS,
    "integer": _NUMBER_LIMITS,
    "array": ("maxItems", "minItems"),
}
_LISTED = {"integer": "number", "object": "{}", "array": "Array<any>"}  # how a list of types spells its members


def declare(tools: list[Schema]) -> str | None:
    """None if a schema has no such spelling. The model is then shown JSON, as its publisher does."""
    try:
        functions = "\n".join(_Function(tool["function"]).text for tool in tools)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Function:
    def __init__(self, function: Schema) -> None:
        parameters = function.get("parameters") or {}
        self._definitions: Schema = {}
        self._recursive = False
        argument = self._object(parameters, "")
        self.text = ""
        if self._recursive:
            self.text = f"interface parameters {self._object(parameters | {'additionalProperties': None}, '')}\n"
            argument = "parameters"
        for name, schema in list(self._definitions.items()):
            self.text += f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}\n"
        self.text += f"{_comment(function.get('description'), '')}type {function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Schema | bool, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._name_of(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_LISTED.get(one) or one for one in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            item = schema.get("items") or {}
            inner = indent + "  "
            if notes := _notes(item, inner):
                return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
            return f"Array<{self._type(item, indent)}>"
        return "number" if kind == "integer" else kind

    def _name_of(self, reference: str) -> str:
        if reference == "#":
            self._recursive = True
            return "parameters"
        name = reference.removeprefix("#/$defs/")
        if name == reference or name not in self._definitions:
            raise LookupError(reference)
        return name

    def _object(self, schema: Schema, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        properties = schema.get("properties", {})
        required = set(schema.get("required", ()))
        inner = indent + "  "
        fields = []
        for name in sorted(properties, key=lambda name: (name not in required, name)):
            field = properties[name]
            notes = _notes(field, inner)
            if isinstance(field, dict) and (default := field.get("default")) is not None:
                spelt = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
                notes += f"{inner}// Default: {spelt}\n"
            label = name if name in required else f"{name}?"
            fields.append(f"{notes}{inner}{label}: {self._type(field, inner)}")
        others = schema.get("additionalProperties")
        if others is False:
            fields.append(f"{inner}[k: string]: never")
        elif others is not None:
            fields.append(f"{inner}[k: string]: {self._type(others, inner)}")
        if not fields:
            return "{}"
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}"


def _notes(schema: Schema | bool, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    notes = _comment(schema.get("description"), indent)
    if not isinstance(schema.get("type"), str) or schema.keys() & {"$ref", "anyOf", "enum"}:
        return notes
    limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(schema["type"], ()) if key in schema]
    if limits:
        notes += f"{indent}// {', '.join(limits)}\n"
    return notes


def _comment(text: str | None, indent: str) -> str:
    if not text:
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n"))
