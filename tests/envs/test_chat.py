import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers import byte_tokenizer, chat_tokenizer
from ppo_gym import InputError
from ppo_gym.envs import TextEnv

QUESTION = [{"role": "user", "content": "Hi"}]


def env_for(prompt, calls=None, **settings):
    def reward(**arguments):
        calls.append(arguments) if calls is not None else None
        return [1.0]

    settings = {"tokenizer": chat_tokenizer(), "render_mode": "ansi"} | settings
    env = TextEnv(prompts=[prompt], reward=reward, **settings)
    env.reset(seed=0)
    return env


def say(env, text):
    for token in env.tokenizer.encode(text, add_special_tokens=False):
        _, _, terminated, _, info = env.step(token)
    return terminated, info


@pytest.mark.parametrize("prompt", ["Hi", QUESTION])
def test_the_template_is_applied_with_one_bos(prompt):
    assert chat_tokenizer().decode(chat_tokenizer().encode("Hi")) == "<bos>Hi"
    assert env_for(prompt).render() == "<bos><turn>u:Hi<over>\n<turn>a:"


def test_a_reply_stops_at_the_end_of_its_turn():
    terminated, info = say(env_for("Hi"), "Yes<over>")
    assert (terminated, info["completion"], info["ended"]) == (True, "Yes", True)


def test_the_template_can_be_turned_off():
    assert env_for("Hi", chat_template=False).render() == "<bos>Hi"


def test_a_system_prompt_goes_to_prompts_without_their_own():
    own = [{"role": "system", "content": "Own"}, *QUESTION]
    assert (
        env_for("Hi", system_prompt="Ours").render().startswith("<bos><turn>s:Ours<over>\n<turn>u")
    )
    assert env_for(own, system_prompt="Ours").render().startswith("<bos><turn>s:Own<over>\n<turn>u")


def test_a_begun_reply_is_continued():
    assert (
        env_for([*QUESTION, {"role": "assistant", "content": "Well"}]).render().endswith("a:Well")
    )


@pytest.mark.parametrize(
    ("prompt", "completion"), [("Hi", "Yes"), (QUESTION, [{"role": "assistant", "content": "Yes"}])]
)
def test_a_completion_has_the_form_of_its_prompt(prompt, completion):
    calls = []
    say(env_for(prompt, calls), "Yes<over>")
    assert (calls[0]["prompts"], calls[0]["completions"]) == ([prompt], [completion])
    assert calls[0]["conversations"] == [[*QUESTION, {"role": "assistant", "content": "Yes"}]]


@pytest.mark.parametrize("stop", ["\n\n", "é!", "<turn>"])
def test_a_stop_string_ends_the_reply_and_is_left_out(stop):
    terminated, info = say(env_for("Hi", stop_strings=["never", stop]), f"One\ntwo{stop}")
    assert (terminated, info["completion"], info["ended"]) == (True, "One\ntwo", True)


@pytest.mark.filterwarnings("ignore:1 of 1 prompts")
def test_a_long_chat_loses_its_oldest_turns_and_then_its_beginning():
    old = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "Older"}]
    chat = [*old, {"role": "user", "content": "0123456789"}]
    shown = "<bos><turn>s:S<over>\n<turn>u:{}<over>\n<turn>a:"
    assert env_for(chat, system_prompt="S", max_prompt_tokens=26).render() == shown.format(
        "0123456789"
    )
    assert env_for(chat, system_prompt="S", max_prompt_tokens=18).render() == shown.format("789")
    begun = [chat[-1], {"role": "assistant", "content": "So"}]
    assert env_for(begun, max_prompt_tokens=13).render().endswith("u:89<over>\n<turn>a:So")
    assert env_for("0123", chat_template=False, max_prompt_tokens=3).render() == "<bos>23"
    with pytest.raises(InputError, match="Raise max_prompt_tokens"):
        env_for(chat, system_prompt="S", max_prompt_tokens=10)


def test_a_sentencepiece_reply_keeps_the_space_that_joins_it_to_the_prompt():
    core = Tokenizer(models.WordLevel({"<end>": 0, "▁so": 1, "▁good": 2, "ness": 3}, "<end>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    for token, completion in [(2, " good"), (3, "ness")]:
        env = env_for("so", tokenizer=tokenizer, max_new_tokens=1)
        assert env.step(token)[4]["completion"] == completion


@pytest.mark.parametrize(("prompt", "settings"), [(QUESTION, {}), ("Hi", {"system_prompt": "S"})])
def test_chat_without_a_template_is_refused(prompt, settings):
    with pytest.raises(InputError, match="Name a chat model"):
        env_for(prompt, tokenizer=byte_tokenizer(), **settings)


@pytest.mark.pretrained
def test_a_real_chat_is_token_for_token_what_its_template_gives():
    class Echo:
        def start(self, rng):
            return "Hi"

        def respond(self, reply):
            return "Again", 0.0

    env = TextEnv(tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", dialogue=Echo)
    env.reset(seed=0)
    for token in env.tokenizer.encode("Hello<|im_end|>"):
        obs, *_ = env.step(token)
    chat = [
        *QUESTION,
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Again"},
    ]
    expected = env.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert obs["input_ids"][obs["attention_mask"] == 1].tolist() == expected
