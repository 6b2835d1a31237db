"""A conversation with a run's language model, or with any other."""

import os

from ppo_gym import agents
from ppo_gym.api.generate import ReplyGenerator
from ppo_gym.api.load import load
from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.fields import checked
from ppo_gym.data.chat.messages import Messages, as_messages, as_text, with_system
from ppo_gym.distributed.devices import choose_device
from ppo_gym.errors import InputError
from ppo_gym.runs.folder import RunFolder
from ppo_gym.writing import user_path


class ChatSession:
    """A model without a chat template continues each line by itself."""

    def __init__(
        self,
        source: str | os.PathLike,
        checkpoint: str = "last",
        system_prompt: str | None = None,
        max_new_tokens: int | None = None,
        deterministic: bool = False,
        device: str = "auto",
        trust_code: bool = False,
    ) -> None:
        checked("max_new_tokens", max_new_tokens, int | None, at_least=1)
        if (user_path(source) / "checkpoints").is_dir():
            folder = RunFolder.open(source)
            if not isinstance(folder.record.parts().get("env"), TextEnvSettings):
                raise InputError(f"{source} trained no language model. Use ppo-gym eval.")
            ReplyGenerator.of_run(
                None, folder, trust_code
            ).check_tools()  # before a large model loads
            agent = load(source, None, device, checkpoint, trust_code=trust_code).agent
            self._generator = ReplyGenerator.of_run(agent, folder, trust_code)
        elif checkpoint != "last":
            raise InputError(
                f"{source} is no run, so it has no checkpoints. Leave out --checkpoint."
            )
        else:
            agent = agents.LanguageAgent(source, critic="none").to(choose_device(device))
            self._generator = ReplyGenerator(agent, {})
        if system_prompt is not None and not self._generator.is_chat:
            raise InputError("This model has no chat template. Leave out --system-prompt.")
        self._options, self._system_prompt = (deterministic, max_new_tokens), system_prompt
        self.clear()

    def clear(self) -> None:
        self._messages: Messages = with_system([], self._system_prompt)

    def say(self, text: str) -> str:
        """The reply, after any calls of tools and their results."""
        asked = self._messages + as_messages(text, "user")
        turns = self._generator.turns(asked if self._generator.is_chat else text, *self._options)
        self._messages = asked + turns
        shown = [f"[{turn['role']}] {as_text(turn)}" for turn in turns[:-1]]
        return "\n".join([*shown, as_text(turns[-1])])
