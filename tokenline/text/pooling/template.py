"""Inputs for a model that reads them through a chat template, as rerankers made from LLMs do."""

from typing import Any

from tokenline.text.pooling.conventions import Conventions
from tokenline.text.prompt.encoder import Encoder


class PoolingTemplate:
    """Renders a text as a user's message, or a pair in the roles `query` and `document`."""

    def __init__(
        self, tokenizer: Any, encoder: Encoder, conventions: Conventions, *, takes_pairs: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._conventions = conventions
        self._roles = ("query", "document") if takes_pairs else ("user",)
        example = ["a"] * len(self._roles)
        first = self.encode("", *example)
        for i, role in enumerate(self._roles):
            other = self.encode("", *example[:i], "7", *example[i + 1 :])
            if other == first:
                raise ValueError(f"its chat template leaves out a message in the role {role!r}")
        # What follows the last text: the model answers there, so truncation must keep it.
        pairs = zip(reversed(first), reversed(other), strict=False)
        self.num_closing_tokens = next((i for i, (a, b) in enumerate(pairs) if a != b), 0)

    def encode(self, prompt: str, *texts: str) -> list[int]:
        """Special tokens that are spelled in `prompt` or in `texts` stay text."""
        turns = [("system", prompt)] if prompt else []
        turns += zip(self._roles, texts, strict=True)
        messages = [{"role": role, "content": self._content(text)} for role, text in turns]
        rendered = self._tokenizer.apply_chat_template(
            messages, **{**self._conventions.template_arguments, "tokenize": False}
        )
        return self._encoder.encode_escaped(rendered)

    def _content(self, text: str) -> str | list[dict[str, str]]:
        text = self._encoder.escape(text)
        return [{"type": "text", "text": text}] if self._conventions.has_content_parts else text
