"""Turns tokens into text as they arrive, in whole characters."""

from collections.abc import Collection, Sequence

from orchestrator.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # What the start of a character decodes to.
_PROMPT_CONTEXT = 4
_MOST_PENDING = 16
_OPEN_TOKENS = 3  # An unfinished character has three bytes at most.


class Detokenizer:
    """Decodes new tokens after the last few, whose own text is then cut off again.

    A token's text can depend on the one before it: a leading space, or the rest of a character.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._pending: list[int] = []  # Tokens whose text may still change.
        self._sent = 0  # Characters of their text that have been given out.
        plain = [token for token in prompt[-_PROMPT_CONTEXT:] if token not in tokenizer.special_ids]
        # The prompt's last tokens may begin inside a character; the longest clean run is taken.
        while _UNFINISHED in (text := tokenizer.decode(plain)):
            del plain[0]
        self._context = plain
        self._context_text = text

    def push(self, token: int) -> str:
        """The text that this token completes. Hidden tokens have none."""
        if token in self._hidden or not self._tokenizer.has_token(token):
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if text and not text.endswith(_UNFINISHED):
            new = text[self._sent :]
            self._context = self._pending
            self._pending = []
            self._sent = 0
            if len(self._context) == 1:
                self._context_text = self._tokenizer.decode_one(token)
            else:
                self._context_text = self._tokenizer.decode(self._context)
            return new
        new = text.rstrip(_UNFINISHED)[self._sent :]
        self._sent += len(new)
        if len(self._pending) > _MOST_PENDING:
            new += self._settle(text)
        return new

    def flush(self) -> str:
        """What is left at the end: U+FFFD for a character that was never finished."""
        return self._pending_text()[self._sent :]

    def _settle(self, text: str) -> str:
        """Gives out all of the pending `text` that only its last few tokens could still change.

        Otherwise bytes that never form a character would be decoded again with every token.
        """
        self._context = []
        self._context_text = ""
        self._pending = self._pending[-_OPEN_TOKENS:]
        tail = self._tokenizer.decode(self._pending)
        held = min(len(text) - self._sent, len(tail) - len(tail.rstrip(_UNFINISHED)))
        new = text[self._sent : len(text) - held]
        self._sent = len(tail) - held
        return new

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of bytes for one bad byte, our context included.
        return self._tokenizer.decode(self._pending)
