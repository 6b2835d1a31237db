"""How long the parts of an episode may get: by the user's limits, or else by the model's context.

An episode that meets a limit of the user's is scored as it is. One that meets ours is left out.
"""

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings

SHORTER_EPISODES = (
    "Lower max_new_tokens (--max-new-tokens) or max_prompt_tokens (--max-prompt-tokens) or, in a "
    "dialogue, max_episode_tokens (--max-episode-tokens)."
)
REPLY_TOKENS = 1024
_TURNS_WITHOUT_HISTORY = 1000  # with one, the context ends a dialogue that never ends
_LONGEST_CONTEXT, _UNKNOWN_CONTEXT = 2**18, 8192


class Lengths:
    """In tokens."""

    def __init__(self, settings: TextSettings, context: int = 10**30) -> None:
        """`context` is huge where nothing says what it is, as in transformers."""
        self._settings, self._context = settings, context if context > 0 else 10**30
        is_known = self._context <= limits.EPISODE_TOKENS.most**2
        usual = min(self._context, _LONGEST_CONTEXT) if is_known else _UNKNOWN_CONTEXT
        self.has_history = settings.has_turns and settings.history
        self.reply = settings.max_new_tokens or REPLY_TOKENS
        self.prompt = min(settings.max_prompt_tokens or usual, self._context - 1)
        self.after_prompt = self.reply
        self.turns: int | None = settings.max_turns if settings.has_turns else 1
        if self.has_history:
            self.after_prompt = settings.max_episode_tokens or max(usual, self.reply)
            if self.turns == 1:
                self.after_prompt = min(self.after_prompt, self.reply)
        else:
            self.turns = self.turns or _TURNS_WITHOUT_HISTORY
        most = (settings.max_prompt_tokens or usual) + self.after_prompt
        limits.EPISODE_TOKENS.check(most, "An episode could have", SHORTER_EPISODES)

    @property
    def most_steps(self) -> int:
        return self.reply * self.turns if self.turns else min(self.after_prompt, self._context)

    def observed(self, longest_prompt: int | None) -> int:
        """The most that an observation holds. `longest_prompt` is given if all were measured."""
        prompt = self._settings.max_prompt_tokens or longest_prompt or self.prompt
        return min(prompt + self.after_prompt, self._context)

    def reply_cut_by(self, reply: int) -> str | None:
        """For a reply that has run out of room: the setting to name, unless it is to be scored."""
        settings = self._settings
        if settings.no_end_penalty or settings.overlong_share:  # they say how it is scored
            return None
        if reply < self.reply and self.has_history and self.turns != 1:
            return self.episode_cut_by
        if settings.max_episode_tokens and reply < self.reply:
            return None
        return None if reply == settings.max_new_tokens else "max_new_tokens"

    @property
    def episode_cut_by(self) -> str | None:
        return None if self._settings.max_episode_tokens else "max_episode_tokens"

    @property
    def prompt_cut_by(self) -> str | None:
        return None if self._settings.max_prompt_tokens else "max_prompt_tokens"

    @property
    def turns_cut_by(self) -> str | None:
        return None if self._settings.max_turns else "max_turns"
