"""Schemas that crash, hang or overrun a grammar engine. Each must get an answer or a 400."""


def chain_of_definitions(length):
    links = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "null"}}}


def required_names(count):
    return {"type": "object", "required": [f"k{n}" for n in range(count)]}


def optional_properties(count):
    return {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(count)}}


def all_of_pairs(count):
    def pair(n):
        return [{"properties": {f"{side}{n}": {"type": "integer"}}} for side in "ab"]

    return {"type": "object", "allOf": [{"anyOf": pair(n)} for n in range(count)]}


def rival_objects(count):
    rivals = [{"type": "object", "properties": {f"k{n}": {"type": "null"}}} for n in range(count)]
    return {"type": "array", "minItems": 1, "items": {"anyOf": rivals}}


def doubling_definitions(depth):
    """Each level holds the next twice, beside a keyword that makes llguidance copy it."""
    levels = {
        f"d{n}": {
            "type": "object",
            "properties": {side: {"type": "object", "$ref": f"#/$defs/d{n + 1}"} for side in "ab"},
        }
        for n in range(depth)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**levels, f"d{depth}": {"type": "object"}}}


def behind_a_property(schema):
    """The trouble starts only some tokens into the reply."""
    return {
        "type": "object",
        "properties": {"first": {"type": "boolean"}, "second": schema},
        "required": ["first", "second"],
        "additionalProperties": False,
    }


HOSTILE_SCHEMAS = {
    "chain of 1,000 definitions": chain_of_definitions(1000),
    "chain of 20,000 definitions": chain_of_definitions(20_000),
    "doubling definitions": doubling_definitions(40),
    "20,000 required names": required_names(20_000),
    "40,000 required names": required_names(40_000),
    "600 optional properties": optional_properties(600),
    "12,000 optional properties": optional_properties(12_000),
    "600 optional properties, later": behind_a_property(optional_properties(600)),
    "allOf of 7 pairs": all_of_pairs(7),
    "allOf of 20 pairs": all_of_pairs(20),
    "2,500 rival objects": rival_objects(2500),
    "enum of 100,000": {"enum": [f"choice {n}" for n in range(100_000)]},
    "long constant": {"const": "x" * 1_000_000},
    "huge minLength": {"type": "string", "minLength": 10**9},
    "huge maxLength": {"type": "string", "maxLength": 10**15},
    "huge minItems": {"type": "array", "minItems": 10**10},
    "huge maxItems": {"type": "array", "maxItems": 10**9},
    "huge minProperties": {"type": "object", "minProperties": 10**9},
    "explosive pattern": {"type": "string", "pattern": "^(.*a.{200}){50}$"},
    "explosive pattern, later": behind_a_property(
        {"type": "string", "pattern": "^([a-z ]*[a-m].{30}|.*[n-z].{29}){20}$"}
    ),
    "nested repeats": {"type": "string", "pattern": "^(((a{1,99}){1,99}){1,99}){1,99}$"},
    "large multipleOf": {"type": "integer", "multipleOf": 999_999_937, "minimum": 1},
    "reference to itself": {"$ref": "#"},
    "endless nesting": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    "ambiguous recursion": {
        "type": "array",
        "minItems": 1,
        "items": {"anyOf": [{"$ref": "#"}, {"type": "array", "items": {"$ref": "#"}}, True]},
    },
}
