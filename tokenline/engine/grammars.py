"""Turns a reply's constraint into a grammar for the runner."""

from collections.abc import Sequence

from tokenline.contract import Grammar, Vocabulary
from tokenline.settings import Settings
from tokenline.text.constraint import Constraint, styled


class GrammarCompiler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def compile(
        self, constraint: Constraint, vocabulary: Vocabulary
    ) -> tuple[Grammar, Sequence[str]]:
        """The grammar, and the parts of the schemas that it leaves out."""
        schemas = [given.schema for given in constraint.schemas]
        as_schema = styled(schemas[0]) if constraint.is_plain_json else None
        return Grammar(constraint.write_lark(schemas), vocabulary, as_schema), ()

    async def close(self) -> None:
        pass
