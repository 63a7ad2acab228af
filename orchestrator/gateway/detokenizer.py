"""Turns tokens into text as they arrive, in whole characters."""

from collections.abc import Collection, Sequence

from orchestrator.gateway.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # What the start of a character decodes to.
_PROMPT_CONTEXT = 4


class Detokenizer:
    """A token's text can depend on the one before it: a leading space, or the rest of a character.

    So new tokens are decoded after the last few, whose own text is then cut off again.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Collection[int]
    ) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._pending: list[int] = []  # Tokens whose text may still change.
        self._sent = 0  # Characters of their text that have been given out.
        self._context: list[int] = []
        self._context_text = ""
        plain = [token for token in prompt[-_PROMPT_CONTEXT:] if token not in tokenizer.special_ids]
        # The prompt's last tokens may begin inside a character; the longest clean run is taken.
        for first in range(len(plain)):
            if _UNFINISHED not in (text := tokenizer.decode(plain[first:])):
                self._context, self._context_text = plain[first:], text
                break

    def push(self, token: int) -> str:
        """The text that this token completes. Hidden tokens have none."""
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if text and not text.endswith(_UNFINISHED):
            new = text[self._sent :]
            self._context, self._pending, self._sent = self._pending, [], 0
            self._context_text = (
                self._tokenizer.decode_one(token)
                if len(self._context) == 1
                else self._tokenizer.decode(self._context)
            )
            return new
        new = text.rstrip(_UNFINISHED)[self._sent :]
        self._sent += len(new)
        return new

    def flush(self) -> str:
        """What is left at the end: U+FFFD for a character that was never finished."""
        return self._pending_text()[self._sent :]

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte-fallback decoders spoil a whole run of bytes for one bad byte, our context included.
        return self._tokenizer.decode(self._pending)
