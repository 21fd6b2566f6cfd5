"""Finds how much of one JSON schema a grammar can hold. It runs only in the sandbox.

llguidance is asked, rather than copied: what it holds depends on its version and on how keywords
meet. Leaving a keyword out only ever allows more values.
"""

import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from tokenline.errors import BadRequestError, UnsupportedError
from tokenline.grammars import keywords
from tokenline.grammars.flatten import FlatSchema, Node, Place, flatten, place_name
from tokenline.grammars.guidance import NO_VALUE, reason_for, refusal
from tokenline.grammars.trial import Trial
from tokenline.text.constraint import RequestSchema, plain_json_lark

MANY_PARTS = 64  # fewer properties or options than this cannot overrun the parser by themselves
MAX_PAIRED_OPTIONS = 32
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_COMBINERS = ("$ref", "allOf", "anyOf")
_BROKEN_IN_ANY_DIALECT = ("missing ), unterminated", "unbalanced parenthesis", "unterminated char")


def relax(given: RequestSchema, trial: Trial) -> tuple[Node, list[str]]:
    """The schema to enforce, and the names of the keywords that it lacks."""
    flat = flatten(given.schema, given.param)
    if omit := set(_unheld_patterns(flat, given.param, trial)):
        flat = flatten(given.schema, given.param, omit)
    if error := trial.compile(_lark(flat, flat.root)):
        omit |= _culprits(given, flat, omit, error, trial)
        flat = flatten(given.schema, given.param, omit)
    _walk_wide_parts(flat, given.param, trial)

    overlapping = [place for place in flat.unions if not _are_disjoint(flat, place, trial)]
    left_out = flat.left_out + overlapping
    names = [place_name(given.param, place) for place in left_out]
    if left_out and given.strict:
        raise UnsupportedError(
            f"The JSON schema is strict, but its {left_out[0][-1]} cannot be enforced, at "
            f"{names[0]}. Remove that keyword, or set strict to false to have it left out.",
            param=given.param,
        )
    return flat.standalone(flat.root), names


def _lark(flat: FlatSchema, node: Node) -> str:
    return plain_json_lark([flat.standalone(node)])


def _unheld_patterns(flat: FlatSchema, param: str, trial: Trial) -> Iterator[Place]:
    errors: dict[tuple[Any, ...], str] = {}
    for place, node in flat.nodes.items():
        if "pattern" not in node:
            continue
        rules = {key: node[key] for key in _STRING_RULES if key in node}
        if (key := tuple(rules.items())) not in errors:
            errors[key] = _pattern_error(rules, trial)
        if "regex parse error" in errors[key] and _is_broken(node["pattern"]):
            name = place_name(param, (*place, "pattern"))
            message = f"The JSON schema is not valid: {name} is not a regular expression."
            raise BadRequestError(message, param=param)
        if errors[key] and not _is_unsatisfiable(errors[key]):
            yield (*place, "pattern")


def _pattern_error(rules: Node, trial: Trial) -> str:
    if error := trial.compile(plain_json_lark([{"type": "string", "pattern": rules["pattern"]}])):
        return error
    lark = plain_json_lark([{"type": "string", **rules}])
    # If only the whole does not compile, another keyword may be at fault.
    return "" if trial.compile(lark) else trial.walk_text(lark)


def _is_unsatisfiable(error: str) -> bool:
    return "Unsatisfiable" in error.partition("\n")[0]  # the other lines quote the schema


def _is_broken(pattern: str) -> bool:
    """Unpaired brackets. Any other fault may be fine in the dialect that the client meant."""
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern.replace("[^]", ".").replace("[]", "."))
    except (re.error, OverflowError) as error:
        return str(error).startswith(_BROKEN_IN_ANY_DIALECT)
    return False


def _culprits(
    given: RequestSchema, flat: FlatSchema, omit: set[Place], error: str, trial: Trial
) -> set[Place]:
    """A few keywords without which the schema compiles, found by halving."""

    def error_without(places: set[Place]) -> str:
        rest = flatten(given.schema, given.param, omit | places)
        found = trial.compile(_lark(rest, rest.root))
        if found and reason_for(found) == NO_VALUE:
            raise refusal(NO_VALUE, given.param)
        return found

    def put_back(places: list[Place]) -> None:
        if not error_without(culprits.difference(places)):
            culprits.difference_update(places)
        elif half := len(places) // 2:
            put_back(places[:half])
            put_back(places[half:])

    if reason_for(error) == NO_VALUE:  # a mistake in the schema, which loosening would hide
        raise refusal(NO_VALUE + _crossed_bounds(flat, given.param), given.param)
    suspects = list(_suspects(flat))
    culprits = set(suspects)
    if not suspects or (error := error_without(culprits)):
        raise refusal(reason_for(error), given.param)
    put_back(suspects)
    return culprits


def _suspects(flat: FlatSchema) -> Iterator[Place]:
    """llguidance also cannot hold the keywords beside a `$ref` that leads back to itself."""
    for place, node in flat.nodes.items():
        for keyword in node:
            is_beside_reference = "$ref" in node and keyword not in _COMBINERS
            if keyword in keywords.HELD_IN_PART or is_beside_reference:
                yield (*place, keyword)


def _crossed_bounds(flat: FlatSchema, param: str) -> str:
    """The likeliest reason for a schema that allows nothing, as the end of a sentence."""
    for place, node in flat.nodes.items():
        for suffix in ("imum", "Length", "Items", "Properties"):
            low, high = f"min{suffix}", f"max{suffix}"
            if low in node and high in node and node[low] > node[high]:
                return f", since {place_name(param, (*place, low))} is above {high}"
    return ""


def _walk_wide_parts(flat: FlatSchema, param: str, trial: Trial) -> None:
    """Refuse now what would fail in the middle of a reply.

    A walk from the root would seldom reach a deep or optional part, so each gets its own.
    """
    wide = [(place, node) for place, node in flat.nodes.items() if _may_fail_late(node)]
    if len(flat.nodes) >= MANY_PARTS or flat.definitions:
        wide += [(place, node) for place, node in flat.nodes.items() if _only_refers(node, flat)]
    if len(flat.nodes) >= MANY_PARTS:
        wide.append(((), flat.root))
    for place, node in sorted(dict(wide).items(), key=lambda part: -_width(part[1])):
        error = trial.walk_structure(_lark(flat, node))
        if error and not _is_unsatisfiable(error):  # llguidance steers around such a part
            where = f", at {place_name(param, place)}" if place else ""
            raise refusal(reason_for(error) + where, param)


def _width(node: Node) -> int:
    return sum(len(node.get(key, ())) for key in ("properties", "anyOf", "allOf"))


def _may_fail_late(node: Node) -> bool:
    num_combined = len(node.get("allOf", ())) + ("$ref" in node) + ("anyOf" in node)
    num_options = len(node.get("anyOf", ()))
    return (
        _width(node) >= MANY_PARTS
        or num_combined > 1
        or num_options > 4
        or "patternProperties" in node
    )


def _only_refers(node: Node, flat: FlatSchema) -> bool:
    """A reference to another reference or combination, which may lead round in a circle."""
    target = flat.resolve(node) if "$ref" in node else True
    return isinstance(target, dict) and any(key in target for key in _COMBINERS)


def _are_disjoint(flat: FlatSchema, place: Place, trial: Trial) -> bool:
    """Whether llguidance can show that no value fits two options of a `oneOf`."""
    # It does not look behind a `$ref`, which is where pydantic puts each option of a union.
    options = [
        flat.resolve(option) if isinstance(option, dict) and [*option] == ["$ref"] else option
        for option in flat.unions[place]
    ]
    siblings = {key: value for key, value in flat.nodes[place[:-1]].items() if key != "anyOf"}
    if not trial.compile(_lark(flat, {"oneOf": options, **siblings})):
        return True
    if len(options) > MAX_PAIRED_OPTIONS:
        return False
    overlaps = [{"allOf": [siblings, *pair]} for pair in itertools.combinations(options, 2)]
    return _is_unsatisfiable(trial.compile(_lark(flat, {"anyOf": overlaps})))
