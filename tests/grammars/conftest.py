import pytest

from tokenline.grammars.compiler import GrammarCompiler


@pytest.fixture(scope="session")
async def compiler():
    """With less time than the real one, which only makes its refusals quicker."""
    compiler = GrammarCompiler(tier_cpu_seconds=[0.6])
    yield compiler
    await compiler.close()
