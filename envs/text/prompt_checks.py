"""Says at the start what would otherwise show in mid-run."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from ppo_gym.data.chat.messages import Conversation, Messages, Tools, as_messages
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.rows import Row
from ppo_gym.envs.text.codec import Codec
from ppo_gym.envs.text.lengths import Lengths
from ppo_gym.envs.text.rewards import GROUP_IDS, Rewards
from ppo_gym.errors import InputError, InputWarning, name_and_flag

_PROMPTS_MEASURED = 1000  # the others are tokenised when their turn comes
_TO_CUT = f"To cut off their beginnings, set {name_and_flag('max_prompt_tokens')}."


class Warner:
    def __init__(self) -> None:
        self._topics: set[str] = set()

    def once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warnings.warn(message, InputWarning, stacklevel=1)

    def of_cut(self, subject: str, lengths: Lengths, topic: str = "cut") -> None:
        message = f"{subject} over max_prompt_tokens ({lengths.prompt}): the beginning is cut off."
        if lengths.prompt_cut_by:
            message = (
                f"{subject} over the {lengths.prompt:,} tokens that fit, and left out. {_TO_CUT}"
            )
        self.once(topic, message)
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

    def check_rows(
        self, prompts: Prompts, name: str, lengths: Lengths, tools: Tools | None
    ) -> int | None:
        """Gives the length of the longest, if they are few enough to measure them all."""
        measured, as_chat = min(len(prompts), _PROMPTS_MEASURED), self._codec.chat is not None
        rows = (prompts.row(i, as_chat)[0] for i in range(measured))
        sizes = [self._check_row(replace(row, tools=tools or row.tools)) for row in rows]
        if too_long := sum(was_cut for _, was_cut in sizes):
            count = str(too_long)
            if measured < len(prompts):
                count = f"About {too_long * len(prompts) // measured:,}"
            subject = f"{count} of {len(prompts):,} {name} are"
            if lengths.prompt_cut_by and 2 * too_long > measured:
                raise InputError(
                    f"{subject} over the {lengths.prompt:,} tokens that fit. {_TO_CUT}"
                )
            self._warner.of_cut(subject, lengths, topic=name)
        return max(size for size, _ in sizes) if measured == len(prompts) else None

    def check_judges(self, row: Row) -> None:
        whole = self._conversation(row, as_messages("Yes.", "assistant"))
        if self._rewards is not None and whole is not None:
            self._rewards.check_conversation(whole)

    def _check_row(self, row: Row) -> tuple[int, bool]:
        """Its length, and whether it was cut. Raises if a template refuses it."""
        chat = self._codec.chat
        if chat is None and (row.tools or row.options):
            self._warner.once(
                "template",
                "No chat template is in use, so the tools and the chat_template_kwargs of "
                f"{row.where} are left out.",
            )
        if chat is not None and row.options:
            chat.check_options(row.options)
        ids, _, was_cut = self._codec.encode_prompt(row)
        self.check_judges(row)
        return len(ids), was_cut
