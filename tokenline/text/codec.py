"""The text layer's one entry: a request becomes a `Prompt`, and each choice gets a `ReplyDecoder`.

A codec does not change once it is made, so any thread may use it.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenline.contract import PreparedImage
from tokenline.errors import (
    AdapterError,
    BadRequestError,
    ContextLengthError,
    StartupError,
    UnsupportedError,
)
from tokenline.request import NamedTool, Request, parts_of
from tokenline.text import files
from tokenline.text.decode import detokenizer
from tokenline.text.decode.parser import ReplySpec
from tokenline.text.decode.reply import ReplyDecoder
from tokenline.text.decode.stops import StopStrings
from tokenline.text.failure import failing_as, tokenizer_error
from tokenline.text.planning import ReplyPlan, ReplyPlanner, reasoning_budget
from tokenline.text.prompt import Prompt, ReasoningCutoff
from tokenline.text.prompt.encoder import Encoder
from tokenline.text.prompt.images import check_image_tokens, cut_between_images, with_markup
from tokenline.text.prompt.infill import Infill
from tokenline.text.prompt.template import ChatTemplate, RenderedChat, Source
from tokenline.text.prompt.truncation import Truncation
from tokenline.text.request_data import check_data, map_strings
from tokenline.text.request_schemas import answer_constraint
from tokenline.text.vocabulary import TokenizerVocabulary

_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs")


class _ChatFormat(NamedTuple):
    """A chat template, and the planner for the replies to its prompts."""

    template: ChatTemplate
    planner: ReplyPlanner


class Codec:
    """Turns requests into ids and ids into text, with one model's tokenizer and chat template."""

    def __init__(
        self,
        tokenizer: Any,
        facts: files.ModelFacts,
        template: Source | None,
        image_template: Source | None = None,
    ) -> None:
        """`image_template` is the processor's. Chats with images use it in place of `template`."""
        self._tokenizer = tokenizer
        self._facts = facts
        self.vocabulary = TokenizerVocabulary(tokenizer)
        self._encoder = Encoder(tokenizer, self.vocabulary)
        self._infill = Infill.find(self._encoder, self.vocabulary)
        self.end_ids: frozenset[int] = facts.end_ids | ({tokenizer.eos_token_id} - {None})
        self._model_templates = (tokenizer.chat_template, image_template)
        template = template or image_template
        self._chat = self._image_chat = self._chat_format(template) if template else None
        if image_template and image_template != template:
            self._image_chat = self._chat_format(image_template)

    @classmethod
    def load(
        cls, folder: Path, *, chat_template: Path | None = None, trust_remote_code: bool = False
    ) -> "Codec":
        with failing_as(lambda why: StartupError(f"the tokenizer of {folder} cannot load: {why}")):
            tokenizer = files.load_tokenizer(Path(folder), trust_remote_code=trust_remote_code)
            templates = tokenizer.chat_template, files.processor_template(Path(folder))
            codec = cls(tokenizer, files.read_facts(Path(folder)), *templates)
        if chat_template is not None:
            name = f"TOKENLINE_CHAT_TEMPLATE={chat_template}"
            with failing_as(lambda why: StartupError(f"{name} is no chat template: {why}")):
                codec._use_template(files.template_text(chat_template.read_bytes()))
        return codec

    def for_adapter(self, tokenizer_files: Mapping[str, bytes]) -> "Codec":
        """Return a codec with the adapter's tokenizer, template and end ids, where it has them."""
        with failing_as(lambda _: AdapterError("the adapter's tokenizer files cannot be read")):
            tokenizer = files.adapter_tokenizer(tokenizer_files, self._tokenizer)
            template = files.adapter_template(tokenizer_files)
            if tokenizer is self._tokenizer:
                codec = copy.copy(self)
            else:
                codec = Codec(tokenizer, self._facts, *self._templates)
            codec.end_ids |= self.end_ids | files.adapter_end_ids(tokenizer_files)
        if template is not None:
            with failing_as(lambda why: AdapterError(f"the adapter's chat template fails: {why}")):
                image_chat = codec._image_chat if codec._image_chat is not codec._chat else None
                codec._use_template(template)
                if image_chat and not self.has_other_template(tokenizer_files):
                    codec._image_chat = image_chat  # a copy of the text template lacks images
        return codec

    def has_other_template(self, adapter_files: Mapping[str, bytes]) -> bool:
        """Whether an adapter's chat template is more than a copy of the model's. None is run."""
        own = (*self._model_templates, *self._templates)
        with failing_as(lambda _: AdapterError("the adapter's tokenizer files cannot be read")):
            brought = files.template_texts(files.adapter_template(adapter_files))
        return bool(brought.difference(*map(files.template_texts, own)))

    @property
    def _templates(self) -> list[Source | None]:
        """Those in use: for chats of text, and for chats with images."""
        return [chat.template.source if chat else None for chat in (self._chat, self._image_chat)]

    def _use_template(self, source: Source) -> None:
        """Replace the model's templates with the operator's or an adapter's, or raise."""
        self._chat = self._image_chat = self._chat_format(source)
        self._chat.template.check()

    def _chat_format(self, source: Source) -> _ChatFormat:
        added_ids = self.vocabulary.added_ids
        template = ChatTemplate(self._tokenizer, source, added_ids)
        response_template = getattr(self._tokenizer, "response_template", None)
        return _ChatFormat(template, ReplyPlanner(template, added_ids, response_template))

    def _chat_format_for(self, request: Request) -> _ChatFormat:
        chat = self._image_chat if parts_of(request.messages, PreparedImage) else self._chat
        if chat is None:
            message = (
                "this model has no chat template: send a prompt, or set TOKENLINE_CHAT_TEMPLATE"
            )
            raise BadRequestError(message, param="messages", code="no_chat_template")
        return chat

    def render(self, request: Request) -> RenderedChat:
        """Run the chat template. An image stands in the text as the template's placeholder."""
        return self._chat_format_for(request).template.render(request)

    def encode(
        self,
        request: Request,
        max_tokens: int,
        *,
        add_special_tokens: bool | None = None,
        runs_lark: bool = True,
    ) -> Prompt:
        """Blocks. Special tokens are added to a raw prompt, and not to a chat, unless told."""
        param = "prompt" if request.messages is None else "messages"
        for name in ("stop", "suffix", *_CHAT_FIELDS):
            check_data(getattr(request, name), name)
        check_data(request.json_schema, request.schema_param)
        if request.pattern:
            check_data(request.pattern.source, request.pattern.param)
        if isinstance(request.prompt, str):
            check_data(request.prompt, param)
        plan = ReplyPlan(ReplySpec(), answer_constraint(request))
        truncation = Truncation.of(
            request, max_tokens, is_encoder_decoder=self._facts.is_encoder_decoder
        )
        images: Sequence[PreparedImage] = ()
        with failing_as(tokenizer_error):
            if request.suffix:
                ids = self._encode_gap(request, max_tokens, truncation)
            elif request.messages is not None:
                ids, images, plan = self._encode_chat(request, max_tokens, runs_lark, truncation)
                check_image_tokens(ids, images)
                ids = self._encoder.with_special_tokens(ids) if add_special_tokens else ids
            elif isinstance(request.prompt, str):
                ids = self._encode_text(request, max_tokens, truncation, add_special_tokens)
            else:
                ids = list(request.prompt or ())
                ids = truncation.cut(ids) if truncation else ids
        ids = ids or [self._begin_id(param)]
        if len(ids) > max_tokens:
            raise _too_long(str(len(ids)), len(ids), max_tokens, param, images)
        return Prompt(
            ids,
            plan.constraint,
            StopStrings(request.stop),
            plan.reply_spec,
            plan.ignored,
            self._cutoff(request, plan),
            self._infill.end_ids if self._infill and request.suffix else frozenset(),
            images,
        )

    def _encode_text(
        self,
        request: Request,
        max_tokens: int,
        truncation: Truncation | None,
        add_special: bool | None,
    ) -> list[int]:
        text, encoder = str(request.prompt), self._encoder
        add_tokens = list if add_special is False else encoder.with_special_tokens
        if truncation is None:
            self._refuse_if_huge(text, max_tokens, "prompt")
            return add_tokens(encoder.encode(text))
        inner = truncation
        if request.truncation_side is None:  # the begin token stays, as in vLLM
            inner = replace(
                truncation, num_tokens=max(truncation.num_tokens - len(add_tokens([])), 0)
            )
        return truncation.cut(add_tokens(inner.encode(text, encoder.encode, encoder)))

    def _encode_gap(
        self, request: Request, max_tokens: int, truncation: Truncation | None
    ) -> list[int]:
        if not isinstance(request.prompt, str):
            raise BadRequestError("suffix needs a prompt that is text", param="suffix")
        if self._infill is None:
            message = "suffix is not supported: this model has no tokens for fill-in-the-middle"
            raise UnsupportedError(message, param="suffix")
        if truncation is None:
            self._refuse_if_huge(request.prompt + request.suffix, max_tokens, "prompt")
        kept = truncation.num_tokens if truncation else None
        return self._infill.encode(request.prompt, request.suffix, kept)

    def _cutoff(self, request: Request, plan: ReplyPlan) -> ReasoningCutoff | None:
        budget = reasoning_budget(request)
        if request.messages is None or budget is None or self._facts.is_encoder_decoder:
            return None
        if not (closings := self._chat_format_for(request).planner.closings(plan.reply_spec)):
            return None
        first, last = map(self._encoder.encode_inner, closings)
        return ReasoningCutoff(budget, first, last, plan.after_reasoning)

    def _encode_chat(
        self, request: Request, max_tokens: int, runs_lark: bool, truncation: Truncation | None
    ) -> tuple[list[int], Sequence[PreparedImage], ReplyPlan]:
        chat = self.render(request)
        if truncation is None:
            self._refuse_if_huge(chat.text, max_tokens, "messages")
        planner = self._chat_format_for(request).planner
        plan = planner.plan(request, chat.text, runs_lark=runs_lark)
        escaped = {
            name: map_strings(getattr(request, name), self._encoder.escape) for name in _CHAT_FIELDS
        }
        encode = self._encoder.encode
        if any(escaped[name] != map_strings(getattr(request, name), str) for name in _CHAT_FIELDS):
            if isinstance(request.tool_choice, NamedTool):
                escaped["tool_choice"] = NamedTool(self._encoder.escape(request.tool_choice.name))
            chat = self.render(replace(request, allowed_tools=None, **escaped))
            encode = self._encoder.encode_escaped
        if plan.reply_spec.response_template:
            plan = replace(plan, reply_spec=replace(plan.reply_spec, prompt_text=chat.text))
        plan = replace(plan, ignored=[*chat.ignored, *plan.ignored])
        text = chat.text + plan.prompt_suffix
        if chat.images:
            return *self._encode_with_images(text, chat.images, encode, truncation), plan
        ids = truncation.encode(text, encode, self._encoder) if truncation else encode(text)
        return ids, (), plan

    def _encode_with_images(
        self,
        text: str,
        images: Sequence[PreparedImage],
        encode: Callable[[str], list[int]],
        truncation: Truncation | None,
    ) -> tuple[list[int], Sequence[PreparedImage]]:
        """Return the ids that transformers' processor gives, and the images that remain in them."""
        text, begin = with_markup(text, images), self._tokenizer.bos_token
        # Unlike a tokenizer, a processor adds special tokens unless the template wrote the first.
        add_tokens = list if begin and text.startswith(begin) else self._encoder.with_special_tokens
        if truncation is None:
            return add_tokens(encode(text)), images
        margin = max(len(self._encoder.encode(image.markup)) for image in images) + 2
        wider = replace(truncation, num_tokens=truncation.num_tokens + margin)
        return cut_between_images(
            add_tokens(wider.encode(text, encode, self._encoder)),
            images,
            truncation.num_tokens,
            keeps_end=truncation.keeps_end,
            encode=self._encoder.encode,
            special_ids=self.vocabulary.special_ids,
        )

    def _refuse_if_huge(self, text: str, max_tokens: int, param: str) -> None:
        if self._encoder.surely_exceeds(text, max_tokens):
            size = f"{len(text)} characters and more than {max_tokens}"
            raise _too_long(size, max_tokens + 1, max_tokens, param)

    def _begin_id(self, param: str) -> int:
        for token_id in (self._tokenizer.bos_token_id, self._facts.begin_id):
            if token_id is not None:
                return int(token_id)
        raise BadRequestError(f"{param} is empty, and this model has no begin token", param=param)

    def decode(self, ids: Sequence[int], *, keep_special: bool = False, final: bool = True) -> str:
        """The text of `ids`. Unless `final`, an unfinished last character is left to the reply."""
        return detokenizer.decode(self.vocabulary, ids, keep_special=keep_special, final=final)

    def reply(
        self, request: Request, prompt: Prompt, index: int, end_ids: Collection[int]
    ) -> ReplyDecoder:
        continued = () if self._facts.is_encoder_decoder else prompt.ids
        return ReplyDecoder(
            self.vocabulary,
            detokenizer.detokenizer_after(self.vocabulary, continued),
            request,
            prompt,
            index=index,
            end_ids=end_ids,
        )


def _too_long(
    size: str, num_tokens: int, max_tokens: int, param: str, images: Sequence[PreparedImage] = ()
) -> BadRequestError:
    message = (
        f"this model's maximum context length is {max_tokens} tokens, "
        f"but the prompt has {size} tokens"
    )
    if images:
        message += f", of which its images take {sum(image.num_tokens for image in images)}"
    return ContextLengthError(message, param=param, prompt_tokens=num_tokens, context=max_tokens)
