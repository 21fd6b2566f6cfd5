"""The OpenAI SDK, set to check every reply against its generated types."""

import openai


def sdk(server, *, strict=True):
    """OpenAI's own legacy completions break those types with nulls, so some tests are lax."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=strict,
    )
