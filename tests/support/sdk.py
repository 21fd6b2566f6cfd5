"""The OpenAI and Anthropic SDKs, set to check every reply against their generated types."""

import anthropic
import openai


def sdk(server, *, strict=True):
    """OpenAI's own legacy completions break those types with nulls, so some tests are lax."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=strict,
    )


def anthropic_sdk(server, *, api_key="none"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, _strict_response_validation=True
    )
