"""gpt-oss: the whole reply is a run of messages, each with a header that names its channel.

<|channel|>analysis<|message|>reasoning<|end|><|start|>assistant
<|channel|>final<|message|>the answer<|return|>
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>
"""

from collections.abc import Callable

from tokenline.text.formats.base import AllowedCalls, CallFormat
from tokenline.text.formats.calls import NAME, CallReader
from tokenline.text.formats.lark import ANY_TEXT, Lark, either, without
from tokenline.text.formats.reader import Parse

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, CALL, RETURN = "<|constrain|>", "<|call|>", "<|return|>"
NEXT_MESSAGE = f"{START}assistant"
ANSWER_HEADER = f"{CHANNEL}final{MESSAGE}"
EFFORTS = ("low", "medium", "high")  # the model knows no others, though its template takes any

_RECIPIENT = " to="
_ENDS = (END, CALL, RETURN, START)
_CONTENT_TYPES = ("", " json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")


class Harmony(CallFormat):
    """gpt-oss's format. Unlike the others, it frames the reasoning and the answer as well."""

    openers = ()
    tags = (START, CHANNEL, MESSAGE, END, CONSTRAIN, CALL, RETURN)
    signature = "to=functions.sample_tool"

    def read_reply(
        self,
        calls: CallReader,
        pass_text: Callable[..., None],
        pass_reasoning: Callable[..., None],
        set_reasoning: Callable[[bool], None],
        *,
        is_verbatim: bool,
    ) -> Parse[None]:
        """Parse a whole reply, and hand each message to the callback for its channel."""
        reader = calls.reader
        while not calls.is_full and (yield from reader.peek()):
            channel, recipient = yield from self._read_header(calls)
            if recipient and calls.tools and (yield from calls.read_arguments(recipient)):
                return  # the model now waits for the result
            pass_message = pass_reasoning if channel == "analysis" else pass_text
            pass_message()
            set_reasoning(channel == "analysis")
            ends = () if is_verbatim and channel == "final" else _ENDS
            yield from reader.take_until(*ends, on_part=pass_message)
            set_reasoning(False)
            if (yield from reader.accept(END, CALL, RETURN)):
                reader.release()

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        _, recipient = yield from self._read_header(calls)
        return (yield from calls.read_arguments(recipient))

    def reply_grammar(
        self, lark: Lark, allowed: AllowedCalls, answer: str | None, has_reasoned: bool
    ) -> str:
        """Return the grammar of a whole reply: reasoning, and then a call or the answer."""
        text = without(ANY_TEXT, *_ENDS)
        options = [self.grammar(lark, allowed, "")] if allowed.tools else []
        if answer or allowed.beside_text:
            header = f"{lark.tag(f'{CHANNEL}final')} {_header_end(lark)}"
            options.append(f"{header} {answer or lark.terminal(text)}")
        channels = [] if has_reasoned else ["analysis"]
        channels += ["commentary"] if allowed.beside_text else []
        before = (
            f"({lark.tag(CHANNEL + channel + MESSAGE)} {lark.until(text, END + NEXT_MESSAGE)})?"
            for channel in channels
        )
        return f"{' '.join(before)} {either(options)}"

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        options = []
        for name, schema in allowed.tools.items():
            channel, recipient = f"{CHANNEL}commentary", f"{_RECIPIENT}functions.{name}"
            header = either(map(lark.tag, (channel + recipient, recipient + channel)))
            options.append(f"{header} {_header_end(lark)} {lark.json(schema)}")
        return either(options)

    def _read_header(self, calls: CallReader) -> Parse[tuple[str, str]]:
        """Return a message's channel and recipient. Both are empty for text with no header."""
        reader, channel, recipient = calls.reader, "", ""
        if not (yield from reader.looking_at(START, CHANNEL, MESSAGE, _RECIPIENT)):
            return channel, recipient
        yield from reader.accept(NEXT_MESSAGE, START)
        while part := (yield from reader.accept(CHANNEL, _RECIPIENT, CONSTRAIN, " ")):
            word = yield from reader.take_while(NAME)
            if part == CHANNEL:
                channel = channel or word
            elif part == _RECIPIENT:
                recipient = word.removeprefix("functions.")
            if word and part == " " and word not in ("json", "code"):
                return channel, recipient  # the header has no end, and this is text
            reader.release()
        yield from reader.accept(MESSAGE)
        reader.release()
        return channel, recipient


def _header_end(lark: Lark) -> str:
    return lark.rule(either(lark.tag(content_type + MESSAGE) for content_type in _CONTENT_TYPES))
