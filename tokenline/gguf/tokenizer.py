"""Rebuilds a GGUF's tokenizer for the `tokenizers` library, with its special tokens and end ids."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from tokenline.errors import first_line, shown
from tokenline.gguf.header import GgufError
from tokenline.gguf.model import GgufModel
from tokenline.gguf.pre_tokenizers import PRE_TOKENIZERS

_SPACE = "▁"  # as SentencePiece writes it
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}  # to transformers' names
# A GGUF has room for one end id, and models have several. So these are known by their spelling.
_END_TOKENS = {
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
}
_MAX_PIECE_CHARS = 512  # of a token that merges can make


class GgufTokenizer:
    """Turns a GGUF's vocabulary into the content of transformers' tokenizer files.

    It raises `GgufError` for a vocabulary whose ids it could not reproduce.
    """

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self._kind = model.require("tokenizer.ggml.model", str)
        self._tokens = model.get_list("tokenizer.ggml.tokens", str)
        types = model.get_list("tokenizer.ggml.token_type", int)
        types = types or [TokenType.NORMAL] * len(self._tokens)
        if not self._tokens or len(types) != len(self._tokens):
            raise GgufError(f"it has {len(self._tokens)} tokens, and types for {len(types)}")
        self._ids: dict[str, int] = {}
        self._added: dict[str, bool] = {}  # whether each is special
        for token_id, (token, kind) in enumerate(zip(self._tokens, types, strict=True)):
            is_padding = token == f"[PAD{token_id}]"  # the converter's name for a spare row
            if token and not is_padding and self._ids.setdefault(token, token_id) == token_id:
                if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
                    self._added[token] = True
                elif kind == TokenType.USER_DEFINED:
                    # The converter unmarks some of Gemma 4's special tokens, for its own parser.
                    has_bar = "|" in (token[1:2], token[-2:-1])  # as in <|turn> and <turn|>
                    self._added[token] = token in _END_TOKENS or has_bar
        by_role = {name: self._token_id(role) for role, name in _ROLES.items()}
        self.special_ids = {name: found for name, found in by_role.items() if found is not None}

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def end_ids(self) -> list[int]:
        spelled = _END_TOKENS & self._added.keys()
        if "<|return|>" in spelled:  # in gpt-oss, <|end|> closes one message of a reply
            spelled.discard("<|end|>")
        stated = [self._token_id(role) for role in ("eos", "eot", "eom")]
        ids = [*stated, *sorted(self._ids[token] for token in spelled)]
        return list(dict.fromkeys(token_id for token_id in ids if token_id is not None))

    def config(self) -> dict[str, Any]:
        """Return the content of `tokenizer_config.json`."""
        config: dict[str, Any] = {"tokenizer_class": "TokenizersBackend"}
        config |= {f"{name}_token": self._tokens[i] for name, i in self.special_ids.items()}
        names = self._model.get_list("tokenizer.chat_templates", str)
        keys = {"default": "tokenizer.chat_template"}
        keys |= {name: f"tokenizer.chat_template.{name}" for name in names if name.isidentifier()}
        templates = {name: text for name, key in keys.items() if (text := self._model.get(key, ""))}
        if templates.keys() == {"default"}:
            config["chat_template"] = templates["default"]
        elif templates:
            config["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
        return config

    def build(self) -> Backend:
        """Return the tokenizer to save as `tokenizer.json`."""
        if self._kind == "gpt2":
            backend, adds_bos = self._byte_level()
        elif self._kind in ("llama", "gemma4"):
            backend, adds_bos = self._sentencepiece(), True
        else:
            raise GgufError(f"its tokenizer is of the kind {shown(self._kind)}")
        # Phi-3's markers take in the white space after them, which the file does not record.
        is_phi3 = (self._model.architecture, self._kind) == ("phi3", "llama")
        unstripped = ("<unk>", "<s>", "<|endoftext|>")
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    special=is_special,
                    normalized=False,
                    rstrip=is_phi3 and token not in unstripped,
                )
                for token, is_special in self._added.items()
            ]
        )
        self._set_post_processor(backend, adds_bos)
        return backend

    def _byte_level(self) -> tuple[Backend, bool]:
        """Return a byte-level BPE, and whether its kind adds a BOS token by default."""
        name = self._model.get("tokenizer.ggml.pre", "default")
        if name == "default":
            raise GgufError("it does not name its pre-tokenizer; convert the model again")
        if name not in PRE_TOKENIZERS:
            raise GgufError(f"its pre-tokenizer, {shown(name)}, is not one that tokenline knows")
        spec = PRE_TOKENIZERS[name]
        backend = self._bpe(self._listed_merges(), ignore_merges=spec.ignore_merges)
        if spec.normalizes_nfc:
            backend.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in spec.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
        backend.decoder = decoders.ByteLevel()
        return backend, spec.adds_bos

    def _sentencepiece(self) -> Backend:
        merges = self._listed_merges() if self._kind == "gemma4" else self._merges_by_score()
        unknown = self.special_ids.get("unk", self._ids.get("<unk>"))
        options = {} if unknown is None else {"unk_token": self._tokens[unknown]}
        backend = self._bpe(merges, byte_fallback=True, fuse_unk=True, **options)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        spelling = normalizers.Replace(" ", _SPACE)
        if not self._model.get("tokenizer.ggml.add_space_prefix", self._kind == "llama"):
            backend.normalizer, backend.decoder = spelling, decoders.Sequence(steps)
            return backend
        if self._model.architecture == "phi3":  # its space comes after each marker, too
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spelling])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        return backend

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Backend:
        try:
            return Backend(models.BPE(self._ids, merges, **options))
        except Exception as error:  # the library has no class of its own
            raise GgufError(f"its tokenizer is damaged: {first_line(error)}") from None

    def _listed_merges(self) -> list[tuple[str, str]]:
        if "tokenizer.ggml.merges" not in self._model:
            raise GgufError("its tokenizer has no merges")
        pairs = (
            merge.partition(" ") for merge in self._model.get_list("tokenizer.ggml.merges", str)
        )
        merges = [(left, right) for left, _, right in pairs]
        for left, right in merges:
            if left + right not in self._ids:
                raise GgufError(f"its tokenizer merges to {shown(left + right)}, which is no token")
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Derive merges from scores: SentencePiece first joins the pair that scores best."""
        scores = self._model.get_list("tokenizer.ggml.scores", float) or [0.0] * len(self)
        if len(scores) != len(self):
            raise GgufError(f"it has {len(self)} tokens, and scores for {len(scores)}")
        pieces = {t for t in self._ids if t not in self._added and len(t) <= _MAX_PIECE_CHARS}
        return [
            (token[:cut], token[cut:])
            for token in sorted(pieces, key=lambda t: (-scores[self._ids[t]], self._ids[t]))
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in pieces and token[cut:] in pieces
        ]

    def _set_post_processor(self, backend: Backend, adds_bos: bool) -> None:
        """Set the special tokens that go around a raw prompt, which is `$A` in the template."""
        added = {
            role: self.special_ids[role]
            for role, default in (("bos", adds_bos), ("eos", False))
            if role in self.special_ids
            and self._model.get(f"tokenizer.ggml.add_{role}_token", default)
        }
        if added:
            tokens = [
                {"id": role, "ids": [token_id], "tokens": [self._tokens[token_id]]}
                for role, token_id in added.items()
            ]
            order = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
            backend.post_processor = processors.TemplateProcessing(order, special_tokens=tokens)

    def _token_id(self, role: str) -> int | None:
        token_id = self._model.get(f"tokenizer.ggml.{role}_token_id", -1)
        is_known = 0 <= token_id < len(self) and self._tokens[token_id] in self._ids
        return token_id if is_known else None
