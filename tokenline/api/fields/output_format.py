"""The fields that hold an answer to a shape: OpenAI's `response_format`, and vLLM's."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator
from pydantic_core import from_json

from tokenline.api.body import Body, Validation, expecting, field_names, unknown_field
from tokenline.api.guards.parsing import count_objects
from tokenline.errors import BadRequestError
from tokenline.request import Pattern

_OLDER = "The older name of a field of structured_outputs."


def _parsed(schema: str | dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    text = schema.removeprefix("\ufeff").encode()
    if isinstance(validation := info.context, Validation):
        what = "the number of objects and arrays in the schema"
        validation.settings.check("max_json_objects", count_objects(text), what, info.field_name)
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError("should be a JSON schema, and is no JSON object")
    return parsed


Schema = Annotated[
    str | dict[str, Any], expecting("a JSON schema, or one as a string"), AfterValidator(_parsed)
]
Choices = Annotated[list[str], Field(fail_fast=True), Field(min_length=1)]


class StructuredOutputs(Body):
    """vLLM's object, with one constraint in it."""

    accepted = ("disable_any_whitespace",)  # there is never more than a space after a separator
    no_ops = {
        "disable_additional_properties": [False],
        "structural_tag": [],
        "whitespace_pattern": [],
    }

    choice: Choices | None = None
    regex: str | None = None
    grammar: str | None = Field(None, description="In Lark, or in GBNF.")
    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False

    @classmethod
    def _check_names(cls, data: dict[str, Any]) -> None:
        """A misspelt constraint is never ignored, as the answer would then be free."""
        super()._check_names(data)
        if all(data.get(name) is None for name in field_names(cls)):
            for name in cls._unknown_names(data):
                raise unknown_field(f"structured_outputs.{name}"[:100])


class StructuredFields(Body):
    """vLLM's constraints."""

    structured_outputs: StructuredOutputs = StructuredOutputs.model_construct()
    guided_choice: Choices | None = Field(None, description=_OLDER)
    guided_regex: str | None = Field(None, description=_OLDER)
    guided_grammar: str | None = Field(None, description=_OLDER)
    guided_json: Schema | None = Field(None, description=_OLDER)

    def structured_fields(self, other_param: str | None = None) -> dict[str, Any]:
        """Return these fields as arguments for `build_request`.

        `other_param` names a constraint that is set too.
        """
        given = self.structured_outputs
        found: dict[str, dict[str, Any]] = {}
        sources: list[tuple[Literal["choice", "regex", "grammar", "json"], Any, Any]] = [
            ("choice", given.choice, self.guided_choice),
            ("regex", given.regex, self.guided_regex),
            ("grammar", given.grammar, self.guided_grammar),
            ("json", given.json_, self.guided_json),
        ]
        for kind, new, old in sources:
            for param, source in ((f"structured_outputs.{kind}", new), (f"guided_{kind}", old)):
                if source is not None and kind == "json":
                    found[param] = {"json_schema": source, "schema_param": param}
                elif source is not None and kind != "json":
                    found[param] = {"pattern": Pattern(kind, source, param)}
        if given.json_object:
            param = "structured_outputs.json_object"
            found[param] = {"json_schema": {"type": "object"}, "schema_param": param}
        if len(params := [*filter(None, [other_param]), *found]) > 1:
            message = f"an answer can have one constraint, not both {params[0]} and {params[1]}"
            raise BadRequestError(message, param=params[1])
        return next(iter(found.values()), {})


class JsonSchema(Body):
    """The schema that the answer must follow. With `strict`, all of it must be enforceable."""

    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    """Whether the answer is free text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with it")
        return self


class FormatFields(StructuredFields):
    """Every constraint of the native stream and of OpenAI's two routes."""

    response_format: ResponseFormat = ResponseFormat(type="text")

    def format_fields(self) -> dict[str, Any]:
        """Return these fields as arguments for `build_request`."""
        if self.response_format.type == "text":
            return self.structured_fields()
        self.structured_fields("response_format")
        if given := self.response_format.json_schema:
            return {"json_schema": given.schema_, "strict_schema": bool(given.strict)}
        return {"json_schema": {"type": "object"}}
