"""The text envs' settings, free of transformers so that the command line can read them quickly."""

from dataclasses import dataclass

from ppo_gym.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    """The rules of a text episode."""

    max_new_tokens: int = setting(64, at_least=1)
    """A reply ends after this many tokens, if no end token came first."""
    max_prompt_tokens: int = setting(512, at_least=1)
    """A longer prompt loses its beginning."""
    end_tokens: tuple[int, ...] | None = setting(None, at_least=0)
    """Token ids that end a reply. None takes the tokenizer's and the generation config's."""
    no_end_penalty: float = setting(0.0, at_least=0)
    """Taken from the score of a reply that max_new_tokens cut off."""
