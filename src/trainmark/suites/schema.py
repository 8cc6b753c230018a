"""The JSON Schema of suite files, for editors."""

import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from trainmark.core.yaml_document import Schema, key_schemas, one_or_many
from trainmark.gates.files import GATES_SCHEMA
from trainmark.spec.options import Option, without_none
from trainmark.suites.conditions import Conditions
from trainmark.suites.entries import BENCHMARKS, REAL_DATA, WATCH, keys_for, options_for

_SCALAR: Schema = {"type": ["string", "number", "boolean"]}
_TYPES: dict[Any, Any] = {bool: "boolean", int: "integer", float: "number"}
_BOUNDS = {
    "at_least": "minimum",
    "above": "exclusiveMinimum",
    "at_most": "maximum",
    "below": "exclusiveMaximum",
}
_OWN_KEYS: dict[str, Schema] = {
    "command": {"description": "A program and its arguments. It is not run in a shell."}
    | {"type": ["string", "array"], "items": _SCALAR},
    REAL_DATA: {"description": "The NAME of `--data NAME=DIR`, or synthetic.", **_SCALAR},
}


def suite_schema() -> Schema:
    definitions: dict[str, Schema] = {}
    shared: dict[str, list[Schema]] = {}

    def define(benchmark: str, key: str) -> Schema:
        found = _OWN_KEYS.get(key) or _option(options_for(benchmark)[key])
        name = key if definitions.setdefault(key, found) == found else f"{benchmark}.{key}"
        definitions[name] = found
        if (reference := {"$ref": f"#/definitions/{name}"}) not in shared.setdefault(key, []):
            shared[key].append(reference)
        return reference

    runs = [_run(name, {key: define(name, key) for key in keys_for(name)}) for name in BENCHMARKS]
    definitions["options"] = _object({k: {"anyOf": v} for k, v in shared.items() if k != "command"})
    definitions["only"] = _object(key_schemas(Conditions))
    options = {"$ref": "#/definitions/options"}
    file = {
        "name": _SCALAR,
        "description": _SCALAR,
        "labels": {"$ref": "#/definitions/label"},
        "defaults": options,
        "targets": {"type": "object", "additionalProperties": options},
        "runs": {"type": "array", "minItems": 1, "items": {"anyOf": runs}},
        "gates": GATES_SCHEMA,
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A trainmark suite"}
    return head | _object(file) | {"required": ["runs"], "definitions": definitions}


def _run(benchmark: str, options: Mapping[str, Schema]) -> Schema:
    axes = {"type": "object", "propertyNames": {"enum": list(options)}}
    own = {
        "name": _SCALAR,
        "benchmark": {"const": benchmark},
        "targets": one_or_many(_SCALAR),
        "only": {"$ref": "#/definitions/only"},
        "matrix": axes,
        "zip": {"type": ["object", "array"]},
        "exclude": {"type": ["object", "array"]},
    }
    return _object(own | dict(options)) | {"required": [] if benchmark == WATCH else ["benchmark"]}


def _object(properties: Mapping[str, Schema]) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _option(option: Option) -> Schema:
    wanted, about = without_none(option.type), {"description": option.help}
    if option.parse:  # which takes text, lists and mappings as it sees fit
        return about
    if get_origin(wanted) is tuple:
        return about | one_or_many(_scalar(get_args(wanted)[0], option))
    return about | _scalar(wanted, option)


def _scalar(wanted: Any, option: Option) -> Schema:
    if get_origin(wanted) is Literal:
        return {"enum": [*get_args(wanted), None]}
    bounds = vars(option.bounds) if option.bounds else {}
    limits = {_BOUNDS[name]: limit for name, limit in bounds.items() if limit is not None}
    return {
        "type": [*([_TYPES[wanted]] if wanted in _TYPES else _SCALAR["type"]), "null"],
        **limits,
    }


if __name__ == "__main__":
    print(json.dumps(suite_schema(), separators=(",", ":")))
