"""Given the same replies, rewards, tools and environments get from us what they get from TRL."""

import copy

import pytest
from datasets import Dataset
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import add_response_schema

from helpers import play, tiny_model
from ppo_gym.data.chat.encoder import Chat
from ppo_gym.data.chat.messages import Conversation
from ppo_gym.envs import TextVectorEnv
from templates import tokenizer_for

QUESTION = [{"role": "user", "content": "USER-TEXT-1"}]
ROOM = 4000
SEEN = []


def note(text: str, times: int) -> str:
    """Keeps a note.

    Args:
        text: The note.
        times: How often.
    """
    SEEN.append(("note", text, times))
    return text * times


class Desk:
    tries = 0

    def reset(self, **row):
        SEEN.append(("reset", copy.deepcopy(row)))
        return " Now."

    def look(self, place: str) -> int:
        """Looks.

        Args:
            place: Where.
        """
        SEEN.append(("look", place))
        raise LookupError(f"No {place}.")

    @staticmethod
    def hint() -> str:
        """Gives a hint."""
        SEEN.append(("hint",))
        return "Look."

    @classmethod
    def make(cls):
        return cls()

    @property
    def accuracy(self):
        return 1 / self.tries

    def get_reward(self):
        SEEN.append(("get_reward",))
        return 1.0


def reward(prompts, completions, completion_ids, answer, environments=(None,), **others):
    kind = type(environments[0]).__name__
    SEEN.append(("reward", copy.deepcopy((prompts[0], completions[0], answer[0])), kind))
    SEEN.append(("ids", list(completion_ids[0])))
    return [0.0] * len(prompts)


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def from_trl(tokenizer, row, replies, **task):
    script = iter(replies)

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            reply = next(script)
            return [list(reply) for _ in prompt_ids], None, None

    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=ROOM)
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 900}
    config = GRPOConfig("out", use_cpu=True, bf16=False, report_to=[], **sizes)
    trainer = Scripted(
        model, reward, config, Dataset.from_list([row]), processing_class=tokenizer, **task
    )
    SEEN.clear()
    trainer.model.train()
    trainer._generate_and_score_completions(copy.deepcopy([row]) + copy.deepcopy([row]))
    return list(SEEN)


def from_us(tokenizer, row, replies, **task):
    room = {"max_prompt_tokens": ROOM // 2, "max_new_tokens": 300}
    envs = TextVectorEnv(2, tokenizer=tokenizer, prompts=[row], reward=reward, **room | task)
    SEEN.clear()
    play(envs, 2 * [[token for reply in replies for token in reply]], seed=[0, 0])
    return list(SEEN)


def both(name, row, messages, tools=None, has_schema=False, **task):
    """What the user's code saw under each. `messages` are said as SFT would teach them."""
    tokenizer = copy.deepcopy(tokenizer_for(name))
    chat, schemas = Chat(tokenizer), [get_json_schema(note)]
    tokenizer.eos_token = tokenizer.pad_token = chat.end
    texts = [
        x if isinstance(x, str) else chat.reply_text(Conversation([*QUESTION, x], schemas))[1]
        for x in messages
    ]
    replies = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    if has_schema:
        add_response_schema(tokenizer)
    task |= {"tools": tools} if tools else {}
    ours = from_us(copy.deepcopy(tokenizer), row, replies, **task)
    return ours, from_trl(tokenizer, row, replies, **task)


def without_ids(seen):
    return [x for x in seen if x[0] != "ids"]


@pytest.fixture(autouse=True)
def _hear_nothing_of_experiments(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "lfm2_2_5"]
)
def test_tools_and_rewards(name):
    thought = {"reasoning_content": "It may be 41."} if name != "llama3_1" else {}
    messages = [
        calling("note", text="milk", times=2),
        {"role": "assistant", "content": "42"} | thought,
    ]
    ours, theirs = both(name, {"prompt": QUESTION, "answer": "42"}, messages, [note])
    assert ("note", "milk", 2) in ours
    assert without_ids(ours) == without_ids(theirs)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_completion_ids_hold_every_reply_and_result(name):
    messages = [calling("note", text="milk", times=2), {"role": "assistant", "content": "42"}]
    ours, theirs = both(name, {"prompt": QUESTION, "answer": "42"}, messages, [note])
    assert ours[-1] == theirs[-1]


@pytest.mark.parametrize("factory", [Desk, {"desk": Desk}])
def test_environments(factory):
    row = {"prompt": QUESTION, "answer": "42", "environment": "desk"}
    messages = [calling("hint"), calling("look", place="shelf"), calling("make")]
    messages.append({"role": "assistant", "content": "42"})
    ours, theirs = both("qwen2_5", row, messages, environment_factory=factory)
    assert {"reset", "hint", "look", "get_reward", "reward"} <= {x[0] for x in ours}
    assert ours == theirs


@pytest.mark.parametrize(
    ("prompt", "has_schema"), [("USER-TEXT-1", False), (QUESTION, False), (QUESTION, True)]
)
def test_without_tools_the_reasoning_is_parted_only_under_a_response_template(prompt, has_schema):
    text = "<thought>Hm.</thought>42<|im_end|>"
    if has_schema:
        text = "<think>\nHm.\n</think>\n\n42<|im_end|>"
    ours, theirs = both("qwen3", {"prompt": prompt, "answer": "42"}, [text], has_schema=has_schema)
    assert ours == theirs
