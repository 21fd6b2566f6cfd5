"""A tokenizer in GLM-4's manner, copied into a model's folder as its remote code.

It is slow (Python), runs on tiktoken, and its tokens are bytes.
"""

import base64
from pathlib import Path

import tiktoken
from transformers import PreTrainedTokenizer

WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"


class GlmLikeTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **options):
        lines = Path(vocab_file).read_text().splitlines()
        self.tokens = [base64.b64decode(line.split()[0]) for line in lines]
        self.ranks = {token: rank for rank, token in enumerate(self.tokens)}
        self.encoding = tiktoken.Encoding(
            "glm-like", pat_str=WORDS, mergeable_ranks=self.ranks, special_tokens={}
        )
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.tokens)

    def get_vocab(self):
        return {**self.ranks, **self.added_tokens_encoder}

    def _tokenize(self, text):
        return [self.tokens[rank] for rank in self.encoding.encode(text)]

    def _convert_token_to_id(self, token):
        return self.ranks.get(token)

    def _convert_id_to_token(self, index):
        return self.tokens[index] if index < len(self.tokens) else ""

    def convert_tokens_to_string(self, tokens):
        data = b"".join(token if isinstance(token, bytes) else token.encode() for token in tokens)
        return data.decode(errors="replace")

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return self.convert_tokens_to_ids(["[gMASK]", "<sop>"]) + token_ids_0
