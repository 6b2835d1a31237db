"""Says at the start what would otherwise show in mid-run."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from ppo_gym.data.chat.messages import Conversation, Messages, Tools, as_messages
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import Row
from ppo_gym.envs.text.codec import Codec
from ppo_gym.envs.text.rewards import GROUP_IDS, Rewards
from ppo_gym.errors import InputError, InputWarning

_PROMPTS_MEASURED = 1000  # the others are tokenised when their turn comes


class Warner:
    def __init__(self) -> None:
        self._topics: set[str] = set()

    def once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warnings.warn(message, InputWarning, stacklevel=1)

    def of_cut(self, subject: str, limit: int, topic: str = "cut") -> None:
        self.once(topic, f"{subject} over max_prompt_tokens ({limit}): the beginning is cut off.")
        self._topics.add("cut")


class PromptChecker:
    """`conversation` gives what a reward model would read of a row and its turns."""

    def __init__(
        self,
        codec: Codec,
        rewards: Rewards | None,
        conversation: Callable[[Row, Messages], Conversation | None],
        warner: Warner,
    ) -> None:
        self._codec, self._rewards = codec, rewards
        self._conversation, self._warner = conversation, warner

    def check_columns(self, prompts: Prompts | None, others: list[str], all_are_used: bool) -> None:
        """`others` are offered to rewards too."""
        names = [*(prompts.column_names if prompts else ()), *others]
        taken = self._rewards.check_columns(names) if self._rewards else set()
        if prompts is None or prompts.version == 1:
            return
        if GROUP_IDS in names and self._rewards and self._rewards.compare_groups:
            raise InputError(
                f'A reward takes "{GROUP_IDS}", the groups of replies, and {prompts.name} '
                "has a column of that name too. Rename the column."
            )
        if not all_are_used:
            prompts.check_shown(taken)

    def check_rows(self, prompts: Prompts, name: str, limit: int, tools: Tools | None) -> None:
        measured, as_chat = min(len(prompts), _PROMPTS_MEASURED), self._codec.chat is not None
        rows = (prompts.row(i, as_chat)[0] for i in range(measured))
        too_long = sum(self._check_row(replace(row, tools=tools or row.tools)) for row in rows)
        if too_long:
            count = str(too_long)
            if measured < len(prompts):
                count = f"About {too_long * len(prompts) // measured:,}"
            self._warner.of_cut(f"{count} of {len(prompts):,} {name} are", limit, topic=name)

    def check_judges(self, row: Row) -> None:
        whole = self._conversation(row, as_messages("Yes.", "assistant"))
        if self._rewards is not None and whole is not None:
            self._rewards.check_conversation(whole)

    def _check_row(self, row: Row) -> bool:
        """Whether it must be cut. Raises if the policy's or a judge's template refuses it."""
        chat = self._codec.chat
        if chat is None and (row.tools or row.options):
            self._warner.once(
                "template",
                "No chat template is in use, so the tools and the chat_template_kwargs of "
                f"{row.where} are left out.",
            )
        if chat is not None and row.options:
            chat.check_options(row.options)
        *_, was_cut = self._codec.encode_prompt(row)
        self.check_judges(row)
        return was_cut
