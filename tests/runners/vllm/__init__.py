"""These import vLLM only inside tests and fixtures: `make test` collects them without it."""
