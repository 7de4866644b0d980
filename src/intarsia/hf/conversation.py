"""The turns of a conversation, as many of them as the model takes."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from intarsia.errors import InputError
from intarsia.generate.options import Options
from intarsia.generate.replies import Reply
from intarsia.hf.chat import Chat


@dataclass(frozen=True)
class Turn:
    message: str
    answer: str


class Conversation:
    """A model with no chat template gets one text to continue, with each message on a new line."""

    def __init__(self, chat: Chat, options: Options, system: str | None = None) -> None:
        self._chat, self._options, self._system = chat, options, system
        self.turns: list[Turn] = []
        if system:
            self._check_system()

    def ask(self, message: str) -> tuple[Reply, int]:
        """With the number of the oldest turns that had to go. Add the new turn once its answer is known."""
        dropped = self._turns_to_drop(message)
        reply = self._chat.reply(self._prompt(self.turns[dropped:], message), self._options)
        del self.turns[:dropped]
        return reply, dropped

    def _turns_to_drop(self, message: str) -> int:
        """All that stays is read again after a cut, so a cut makes room for many turns."""
        limit, count = self._chat.limit, len(self.turns)
        most = limit - min(self._options.most_tokens, limit / 4)

        def fits(dropped: int, tokens: float) -> bool:
            return len(self._prompt(self.turns[dropped:], message)) <= tokens

        if not count or fits(0, most):
            return 0
        if not fits(count - 1, most):
            return count
        return bisect.bisect_left(range(count - 1), True, key=lambda dropped: fits(dropped, limit / 2))

    def _prompt(self, turns: Sequence[Turn], message: str) -> list[int]:
        system = [self._system] if self._system else []
        if not self._chat.has_template:
            lines = [*system, *(turn.message + turn.answer for turn in turns), message]
            return self._chat.prompt_of_text("\n".join(lines))
        messages = [("system", text) for text in system]
        for turn in turns:
            messages += [("user", turn.message), ("assistant", turn.answer)]
        messages.append(("user", message))
        return self._chat.prompt_of_messages([{"role": role, "content": text} for role, text in messages])

    def _check_system(self) -> None:
        chat, advice = self._chat, "Leave out --system, and put its text in your first message."
        try:
            prompt = self._prompt([], "Hello")
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. {advice}") from error
        other = [{"role": "system", "content": f"Not {self._system}"}, {"role": "user", "content": "Hello"}]
        if chat.has_template and prompt == chat.prompt_of_messages(other):
            raise InputError(f"The model's chat template passes over a system message. {advice}")
        if len(prompt) >= chat.limit:
            raise InputError(
                f"With --system a prompt has {len(prompt):,} tokens, and the model takes {chat.limit:,}. "
                "Shorten it."
            )
