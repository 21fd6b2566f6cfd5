"""Relaxes a JSON schema to what a grammar can enforce. It runs only in the sandbox.

What llguidance enforces depends on its version and on how keywords combine, so it is found by
compiling, and not from a copy of its rules. Leaving a keyword out only ever allows more values.
"""

import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from tokenline.errors import BadRequestError, UnsupportedError
from tokenline.grammars import keywords
from tokenline.grammars.flatten import FlatSchema, Node, SchemaPath, flatten, path_name
from tokenline.grammars.guidance import NO_VALUE, reason_for, refusal
from tokenline.grammars.tester import GrammarTester
from tokenline.text.constraint import RequestSchema, plain_json_lark

MANY_PARTS = 64  # fewer properties or options than this cannot overrun the parser by themselves
MAX_PAIRED_OPTIONS = 32
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_BOUNDS = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)
_COMBINERS = ("$ref", "allOf", "anyOf")
_BROKEN_IN_ANY_DIALECT = ("missing ), unterminated", "unbalanced parenthesis", "unterminated char")


def relax(given: RequestSchema, tester: GrammarTester) -> tuple[Node, list[str]]:
    """Return the schema to enforce, and the paths of the keywords that were left out of it."""
    flat = flatten(given.schema, given.param)
    if omit := set(_unsupported_patterns(flat, given.param, tester)):
        flat = flatten(given.schema, given.param, omit)
    if error := tester.compile_error(_lark(flat, flat.root)):
        omit |= _failing_keywords(given, flat, omit, error, tester)
        flat = flatten(given.schema, given.param, omit)
    _test_risky_parts(flat, given.param, tester)

    overlapping = [path for path in flat.unions if not _are_disjoint(flat, path, tester)]
    left_out = flat.left_out + overlapping
    names = [path_name(given.param, path) for path in left_out]
    if left_out and given.strict:
        raise UnsupportedError(
            f"The JSON schema is strict, but its {left_out[0][-1]} cannot be enforced, at "
            f"{names[0]}. Remove that keyword, or set strict to false to have it left out.",
            param=given.param,
        )
    return flat.standalone(flat.root), names


def _lark(flat: FlatSchema, node: Node) -> str:
    return plain_json_lark([flat.standalone(node)])


def _unsupported_patterns(
    flat: FlatSchema, param: str, tester: GrammarTester
) -> Iterator[SchemaPath]:
    errors: dict[tuple[Any, ...], str] = {}
    for path, node in flat.nodes.items():
        if "pattern" not in node:
            continue
        rules = {key: node[key] for key in _STRING_RULES if key in node}
        if (key := tuple(rules.items())) not in errors:
            errors[key] = _pattern_error(rules, tester)
        if "regex parse error" in errors[key] and _has_unpaired_brackets(node["pattern"]):
            name = path_name(param, (*path, "pattern"))
            message = f"The JSON schema is not valid: {name} is not a regular expression."
            raise BadRequestError(message, param=param)
        if errors[key] and not _is_unsatisfiable(errors[key]):
            yield (*path, "pattern")


def _pattern_error(rules: Node, tester: GrammarTester) -> str:
    if error := tester.compile_error(
        plain_json_lark([{"type": "string", "pattern": rules["pattern"]}])
    ):
        return error
    lark = plain_json_lark([{"type": "string", **rules}])
    # If only the whole does not compile, another keyword may be at fault.
    return "" if tester.compile_error(lark) else tester.text_walk_error(lark)


def _is_unsatisfiable(error: str) -> bool:
    return "Unsatisfiable" in error.partition("\n")[0]  # the other lines quote the schema


def _has_unpaired_brackets(pattern: str) -> bool:
    """Find the one kind of fault that is wrong in every dialect that the client may have meant."""
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern.replace("[^]", ".").replace("[]", "."))
    except (re.error, OverflowError) as error:
        return str(error).startswith(_BROKEN_IN_ANY_DIALECT)
    return False


def _failing_keywords(
    given: RequestSchema, flat: FlatSchema, omit: set[SchemaPath], error: str, tester: GrammarTester
) -> set[SchemaPath]:
    """Find a few keywords without which the schema compiles.

    All doubtful keywords are left out first, and then put back by bisection.
    """

    def error_without(paths: set[SchemaPath]) -> str:
        rest = flatten(given.schema, given.param, omit | paths)
        found = tester.compile_error(_lark(rest, rest.root))
        if found and reason_for(found) == NO_VALUE:
            raise refusal(NO_VALUE, given.param)
        return found

    def put_back(paths: list[SchemaPath]) -> None:
        if not error_without(omitted.difference(paths)):
            omitted.difference_update(paths)
        elif half := len(paths) // 2:
            put_back(paths[:half])
            put_back(paths[half:])

    if reason_for(error) == NO_VALUE:  # a mistake in the schema, which loosening would hide
        raise refusal(NO_VALUE + _explain_crossed_bounds(flat, given.param), given.param)
    doubtful = list(_doubtful_keywords(flat))
    omitted = set(doubtful)
    if not doubtful or (error := error_without(omitted)):
        raise refusal(reason_for(error), given.param)
    put_back(doubtful)
    return omitted


def _doubtful_keywords(flat: FlatSchema) -> Iterator[SchemaPath]:
    """Yield the keywords that may be why llguidance fails.

    Those are the partly enforced ones, and any beside a `$ref`, which fail if it is recursive.
    """
    for path, node in flat.nodes.items():
        for keyword in node:
            is_beside_reference = "$ref" in node and keyword not in _COMBINERS
            if keyword in keywords.PARTLY_ENFORCED or is_beside_reference:
                yield (*path, keyword)


def _explain_crossed_bounds(flat: FlatSchema, param: str) -> str:
    """Name a minimum that is above its maximum, as the end of a sentence, if there is one."""
    for path, node in flat.nodes.items():
        for low, high in _BOUNDS:
            if low in node and high in node and node[low] > node[high]:
                return f", since {path_name(param, (*path, low))} is above {high}"
    return ""


def _test_risky_parts(flat: FlatSchema, param: str, tester: GrammarTester) -> None:
    """Refuse now what would fail in the middle of a reply.

    A walk from the root would seldom reach a deep or optional part, so each gets its own.
    """
    risky = [(path, node) for path, node in flat.nodes.items() if _may_fail_mid_reply(node)]
    if len(flat.nodes) >= MANY_PARTS or flat.definitions:
        risky += [
            (path, node) for path, node in flat.nodes.items() if _is_indirect_reference(node, flat)
        ]
    if len(flat.nodes) >= MANY_PARTS:
        risky.append(((), flat.root))
    for path, node in sorted(dict(risky).items(), key=lambda part: -_width(part[1])):
        error = tester.structure_walk_error(_lark(flat, node))
        if error and not _is_unsatisfiable(error):  # llguidance steers around such a part
            where = f", at {path_name(param, path)}" if path else ""
            raise refusal(reason_for(error) + where, param)


def _width(node: Node) -> int:
    return sum(len(node.get(key, ())) for key in ("properties", "anyOf", "allOf"))


def _may_fail_mid_reply(node: Node) -> bool:
    num_combined = len(node.get("allOf", ())) + ("$ref" in node) + ("anyOf" in node)
    num_options = len(node.get("anyOf", ()))
    return (
        _width(node) >= MANY_PARTS
        or num_combined > 1
        or num_options > 4
        or "patternProperties" in node
    )


def _is_indirect_reference(node: Node, flat: FlatSchema) -> bool:
    """Return whether it refers to a reference or a combination, and so may be in a cycle."""
    target = flat.resolve(node) if "$ref" in node else True
    return isinstance(target, dict) and any(key in target for key in _COMBINERS)


def _are_disjoint(flat: FlatSchema, path: SchemaPath, tester: GrammarTester) -> bool:
    """Return whether llguidance can show that no value fits two options of a `oneOf`."""
    # It does not look behind a `$ref`, which is where pydantic puts each option of a union.
    options = [
        flat.resolve(option) if isinstance(option, dict) and [*option] == ["$ref"] else option
        for option in flat.unions[path]
    ]
    siblings = {key: value for key, value in flat.nodes[path[:-1]].items() if key != "anyOf"}
    if not tester.compile_error(_lark(flat, {"oneOf": options, **siblings})):
        return True
    if len(options) > MAX_PAIRED_OPTIONS:
        return False
    overlaps = [{"allOf": [siblings, *pair]} for pair in itertools.combinations(options, 2)]
    return _is_unsatisfiable(tester.compile_error(_lark(flat, {"anyOf": overlaps})))
