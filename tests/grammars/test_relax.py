"""What a grammar cannot hold is left out and named. jsonschema says which values are valid."""

from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from jsonschema.validators import validator_for

from tests.grammars.kit import accepts, compile_schema
from tokenline.errors import BadRequestError

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LOOKAHEAD = "^(?=.*[0-9]).+$"
DRAFT_7 = Draft7Validator.META_SCHEMA["$id"]
VALUES = [
    *(None, True, 0, 1, 2, 2.5, -7, "", "a", "a1", "abcd"),
    *([], [1], [1, 1], [1, 2], ["a"], [1, "a"], [[]], [[1]]),
    *({}, {"a": 1}, {"a": "a"}, {"b": 1}, {"a1": 1}, {"a": 1, "b": 1}, {"a": 1, "b": "a"}),
    *({"a": {}}, {"a": {"a": {}}}, {"a": [1, 1]}, {"a": [1]}),
    *({"not": 1}, {"not": "a"}, {"uniqueItems": True}, {"not": 1, "format": "a", "$ref": 1}),
]


def object_of(**properties):
    return {"type": "object", "properties": properties}


def valid_values(schema):
    validator = validator_for(schema, default=Draft202012Validator)(schema)
    return [value for value in VALUES if validator.is_valid(value)]


def allowed_values(grammar):
    return [value for value in VALUES if accepts(grammar, value)]


UNIQUE = {"type": "array", "items": INTEGER, "uniqueItems": True}
LOOSENED = [
    (UNIQUE, ["uniqueItems"]),
    ({**UNIQUE, "x-guidance": {"lenient": True}}, ["uniqueItems"]),
    ({"type": "array", "contains": INTEGER, "minContains": 2}, ["contains", "minContains"]),
    ({"type": "integer", "not": {"const": 1}}, ["not"]),
    ({"type": "integer", "if": {"minimum": 1}, "then": {"const": 2}}, ["if", "then"]),
    ({"type": "object", "propertyNames": {"enum": ["a"]}}, ["propertyNames"]),
    ({"type": "object", "dependentRequired": {"a": ["b"]}}, ["dependentRequired"]),
    ({**object_of(a=INTEGER), "unevaluatedProperties": False}, ["unevaluatedProperties"]),
    ({**object_of(a=INTEGER, b=INTEGER), "minProperties": 2}, ["minProperties"]),
    ({"type": "string", "pattern": LOOKAHEAD, "maxLength": 3}, ["pattern"]),
    ({"type": "string", "pattern": r"^(a)\1?$"}, ["pattern"]),
    ({"type": "string", "pattern": "^a", "maxLength": 10**15}, ["maxLength"]),
    ({"type": "number", "minimum": 0, "maximum": 1.7e308}, ["maximum"]),
    ({"oneOf": [INTEGER, {"type": "number"}]}, ["oneOf"]),
    # Without its `not`, the first option also takes 1, and a `oneOf` would then refuse that.
    (
        {"oneOf": [{**INTEGER, "not": {"const": 1}}, {"const": 1}]},
        ["oneOf.0.not", "oneOf"],
    ),
    # Without its patterns, `additionalProperties` would refuse the keys that they matched.
    (
        {
            "type": "object",
            "patternProperties": {LOOKAHEAD: INTEGER},
            "additionalProperties": False,
        },
        ["patternProperties"],
    ),
    ({"type": "object", "patternProperties": {"a": INTEGER, "1": INTEGER}}, ["patternProperties"]),
    ({**object_of(a={"$ref": "#/$defs/set"}), "$defs": {"set": UNIQUE}}, ["$defs.set.uniqueItems"]),
    ({**object_of(a={"$ref": "#/x/y"}), "x": {"y": UNIQUE}}, ["x.y.uniqueItems"]),
    ({**object_of(a={"$ref": "#/not"}), "not": INTEGER}, ["not"]),
    (object_of(a={"$ref": "#", "type": "object"}), ["properties.a.type"]),
]


@pytest.mark.parametrize(("schema", "places"), LOOSENED, ids=str)
async def test_leaving_out_only_loosens_and_strict_refuses_it(compiler, schema, places):
    names = tuple(f"response_format.{place}" for place in places)
    grammar, ignored = await compile_schema(compiler, schema)
    assert ignored == names
    allowed = allowed_values(grammar)
    assert all(value in allowed for value in valid_values(schema))
    assert None not in allowed  # the rest of the schema still holds

    with pytest.raises(BadRequestError) as refusal:
        await compile_schema(compiler, schema, strict=True)
    assert names[0] in refusal.value.message
    assert refusal.value.param == "response_format"


EXACT = [
    {"type": "string", "format": "colour"},
    {"type": "string", "maxLength": 2.0, "deprecated": True, "required": True, "uniqueItems": True},
    {"type": "array", "uniqueItems": False},
    {"type": "object", "propertyNames": STRING},
    {"anyOf": [{"not": {}}, STRING]},
    {"oneOf": [INTEGER, STRING]},
    {"oneOf": [{"const": 1, "title": "one"}, {"const": 2, "title": "two"}]},
    {"anyOf": [STRING, {"const": 1}], "oneOf": [INTEGER, {"type": "array"}]},
    object_of(**{"not": INTEGER, "format": STRING, "$ref": INTEGER, "uniqueItems": INTEGER}),
    {"enum": [{"not": 1}, {"uniqueItems": True}], "default": {"not": 1}},
    {"type": "array", "items": {"$ref": "#"}},
    {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER, "unused": UNIQUE}},
    {"$ref": "#number", "$defs": {"a": {"$anchor": "number", **INTEGER}}},
    {
        "$id": "https://example.com/root",
        "$ref": "inner",
        "$defs": {"n": STRING, "a": {"$id": "inner", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}}},
    },
    {"$schema": DRAFT_7, "type": "array", "items": [INTEGER], "additionalItems": STRING},
    {"type": "array", "prefixItems": [INTEGER], "items": STRING, "additionalItems": False},
]


@pytest.mark.parametrize("schema", EXACT, ids=str)
async def test_what_can_be_held_is_held_exactly_even_under_strict(compiler, schema):
    grammar, ignored = await compile_schema(compiler, schema, strict=True)
    assert not ignored
    assert allowed_values(grammar) == valid_values(schema) != []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    path: Path
    secret: pydantic.SecretStr
    photo: bytes
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


class TaggedHome(Home):
    tags: set[str]


async def test_pydantics_types_run(compiler):
    home = {"path": "/a", "secret": "b", "photo": "c", "pet": {"kind": "dog"}}
    grammar, _ = await compile_schema(compiler, Home.model_json_schema(), strict=True)
    assert accepts(grammar, home)
    assert not accepts(grammar, home | {"pet": {"kind": "fox"}})
    grammar, ignored = await compile_schema(compiler, TaggedHome.model_json_schema())
    assert ignored == ("response_format.properties.tags.uniqueItems",)
    assert accepts(grammar, home | {"tags": ["a"]}) and not accepts(grammar, home | {"tags": [1]})


async def test_a_known_format_is_still_enforced(compiler):
    grammar, _ = await compile_schema(compiler, {"type": "string", "format": "date"})
    assert accepts(grammar, "2024-02-28") and not accepts(grammar, "today")


async def test_another_document_is_not_fetched(compiler):
    grammar, ignored = await compile_schema(compiler, object_of(a={"$ref": "other.json#/a"}))
    assert ignored == ("response_format.properties.a.$ref",)
    assert accepts(grammar, {"a": 1})


async def test_the_names_are_few_and_short(compiler):
    schema = object_of(**{f"{n}{'x' * 1000}": UNIQUE for n in range(40)})
    _, ignored = await compile_schema(compiler, schema)
    assert len(ignored) == 16 and max(map(len, ignored)) < 100


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (object_of(a={"type": "colour"}), "response_format.properties.a.type must be one of"),
        (object_of(a="string"), "response_format.properties.a must be a schema"),
        ({"type": 7}, "response_format.type must be"),
        ({"type": "string", "maxLength": -1}, "response_format.maxLength must be a whole number"),
        ({"type": "string", "pattern": "("}, "response_format.pattern is not a regular expression"),
        ({"const": [float("nan")]}, "response_format.const must be a JSON value"),
        ({"$ref": "#/$defs/missing"}, "'#/$defs/missing', which is not in the schema"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "response_format.minimum is above"),
        ({"enum": []}, "no value is valid"),
        ({"not": {}}, "no value is valid"),
        ({"const": "\ud800"}, "not valid Unicode"),
    ],
    ids=ascii,
)
async def test_a_mistake_in_a_schema_is_refused_and_not_left_out(compiler, schema, words):
    with pytest.raises(BadRequestError) as refusal:
        await compile_schema(compiler, schema)
    assert words in refusal.value.message
    assert refusal.value.param == "response_format"
