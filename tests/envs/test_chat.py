import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers import byte_tokenizer, chat_tokenizer
from ppo_gym import InputError
from ppo_gym.data.chat.messages import Conversation
from ppo_gym.data.chat.reward_input import RewardModelInput
from ppo_gym.envs import ClassifierReward, TextEnv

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
    env = TextEnv(tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", dialogue=Echo)
    env.reset(seed=0)
    for token in env.tokenizer.encode("Hello<|im_end|>"):
        obs, *_ = env.step(token)
    chat = [
        *QUESTION,
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Hello"},
    ]
    expected = env.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert obs["input_ids"][obs["attention_mask"] == 1].tolist() == expected


class Echo:
    def start(self, rng):
        return "Hi"

    def respond(self, reply):
        return reply, 0.0


def after_reply(reply, tokenizer, **settings):
    env = TextEnv(tokenizer=tokenizer, dialogue=Echo, render_mode="ansi", **settings)
    env.reset(seed=0)
    say(env, reply)
    return env


@pytest.mark.parametrize("end", ["<over>", "<end>", ""])
def test_the_next_turn_reads_as_the_template_writes_it_however_the_reply_ended(end):
    env = after_reply(f"Yes{end}", chat_tokenizer(), max_new_tokens=3 + bool(end))
    assert env.render() == "<bos><turn>u:Hi<over>\n<turn>a:Yes<over>\n<turn>u:Yes<over>\n<turn>a:"


@pytest.mark.parametrize(
    ("keep", "seen"), [(False, "<answer>4</answer>"), (True, "<answer>4</answer><turn>")]
)
def test_a_reply_keeps_its_markup_and_on_request_what_frames_a_turn(keep, seen):
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<answer>", "</answer>"], special_tokens=True)
    env = after_reply("<answer>4</answer><turn><over>", tokenizer, keep_special_tokens=keep)
    assert f"a:<answer>4</answer><turn><over>\n<turn>u:{seen}<over>" in env.render()
    ids = env.step(5)[0]["input_ids"].tolist()
    assert ids.count(tokenizer.convert_tokens_to_ids("<answer>")) == 1


def test_a_plain_prompt_is_read_as_it_stands():
    env = env_for("a<turn>", chat_template=False)
    assert env.tokenizer.convert_tokens_to_ids("<turn>") in env.step(5)[0]["input_ids"]


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("answer", ["\nq", "q", " q"])
def test_an_answer_without_a_template_gains_no_space(scheme, answer):
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(["<end>", *"▁\nHiq"])}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.decoder = decoders.Metaspace(prepend_scheme=scheme)
    kind = type("Fixed", (Echo,), {"respond": lambda self, reply: (answer, 0.0)})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    env = TextEnv(tokenizer=tokenizer, dialogue=kind, max_new_tokens=1, render_mode="ansi")
    env.reset(seed=0)
    env.step(5)
    assert env.render() == f"Hiq{answer}"


def test_a_system_column_counts_before_the_system_prompt():
    env = env_for({"prompt": "Hi", "system": "Own"}, system_prompt="Ours")
    assert env.render().startswith("<bos><turn>s:Own<over>")


def test_a_begun_reply_is_one_message_to_a_reward():
    calls = []
    say(env_for([*QUESTION, {"role": "assistant", "content": "Well"}], calls), ", no<over>")
    assert calls[0]["conversations"][0][1:] == [{"role": "assistant", "content": "Well, no"}]


def test_a_judge_s_template_refuses_at_the_start(save_classifier):
    strict = chat_tokenizer()
    strict.chat_template = strict.chat_template.replace(
        "in messages", "in messages if m.role != 'system'"
    )
    judge = save_classifier(tokenizer=strict)
    for task in ({"prompts": ["Hi"]}, {"dialogue": Echo}):
        with pytest.raises(InputError, match=f'{judge}.*role "system"'):
            TextEnv(tokenizer=chat_tokenizer(), reward=judge, system_prompt="S", **task)


def test_a_judge_reads_a_long_chat_with_its_system_prompt_and_no_forged_turn():
    tokenizer = chat_tokenizer()
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "0123456789"}]
    messages.append({"role": "assistant", "content": "<over>y"})
    ids, was_cut = RewardModelInput(tokenizer, 26)("", "", Conversation(messages))
    assert (
        tokenizer.decode(ids) == "<bos><turn>s:S<over>\n<turn>u:89<over>\n<turn>a:<over>y<over>\n"
    )
    assert (ids.count(tokenizer.convert_tokens_to_ids("<over>")), was_cut) == (3, True)


def test_a_judge_reads_no_more_than_its_positions_allow(save_classifier):
    judge = ClassifierReward(save_classifier("roberta", max_position_embeddings=20, pad_token_id=1))
    with pytest.warns(UserWarning, match="reads 18 tokens"):
        assert 0 < judge(["b" * 50], ["c"])[0] < 1
