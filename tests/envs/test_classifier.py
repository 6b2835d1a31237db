from functools import partial

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from helpers import (
    END,
    A,
    byte_tokenizer,
    chat_tokenizer,
    make_ppo,
    text_envs,
    text_settings,
    tiny_agent,
)
from ppo_gym import InputError
from ppo_gym.envs import ClassifierReward, TextEnv


def logits_alone(folder, text):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    return model(torch.tensor([ids])).logits[0].detach()


@pytest.mark.parametrize(("kind", "pad"), [("bert", 0), ("gpt2", None), ("gpt2", 0)])
def test_a_text_scores_the_same_in_any_batch(save_classifier, kind, pad):
    folder = save_classifier(kind, byte_tokenizer(), pad_token_id=pad)
    replies = ["!", " a much longer reply", "", "<end>"]
    expected = [logits_alone(folder, "So" + reply).softmax(0)[1].item() for reply in replies]
    assert ClassifierReward(folder)(["So"] * 4, replies) == pytest.approx(expected, abs=1e-5)


def test_it_reads_with_its_own_vocabulary(save_classifier):
    folder = save_classifier(tokenizer=byte_tokenizer(), num_labels=1)
    [report] = make_ppo(text_envs(3, reward=folder), tiny_agent()).iterate()
    for episode in report.episodes:
        text = episode.info["prompt"] + episode.info["completion"]
        assert episode.score == pytest.approx(logits_alone(folder, text).item(), abs=1e-5)


def test_a_long_text_loses_its_prompt_first_with_one_warning(save_classifier):
    folder = save_classifier(max_position_embeddings=6, num_labels=1)
    with pytest.warns(UserWarning, match="the prompt first") as caught:
        scores = ClassifierReward(folder)(["aaaaaab", "ccccccb"], ["defgd", "defgd"])
    assert len(caught) == 1
    assert scores == pytest.approx([logits_alone(folder, "bdefgd").item()] * 2, abs=1e-5)


def test_a_label_is_chosen_by_name_and_never_guessed(save_classifier):
    folder = save_classifier(id2label={0: "polite", 1: "toxic"})
    expected = logits_alone(folder, "ab").softmax(0)[0].item()
    assert ClassifierReward(folder, "POLITE")(["a"], ["b"]) == pytest.approx([expected])
    for name in (folder, f"{folder}#kind"):
        with pytest.raises(InputError, match="found: polite, toxic"):
            text_envs(reward=name)


def test_a_language_model_is_no_reward_model(model_dir):
    with pytest.raises(InputError, match="GPT2LMHeadModel, so its scores would be random"):
        ClassifierReward(model_dir)


@pytest.mark.parametrize("prompt", ["Hi", [{"role": "user", "content": "Hi"}]])
def test_a_chat_is_read_in_the_reward_model_s_own_template(save_classifier, prompt):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    plain_tokenizer = byte_tokenizer()
    for reader, text in [(tokenizer, "[Hi][Yo]"), (plain_tokenizer, "Hi\n\nYo")]:
        folder = save_classifier("llama", reader, num_labels=1)
        env = TextEnv(tokenizer=chat_tokenizer(), prompts=[prompt], reward=folder, max_new_tokens=2)
        env.reset(seed=0)
        scores = [env.step(token)[1] for token in plain_tokenizer.encode("Yo")]
        assert scores[-1] == pytest.approx(logits_alone(folder, text).item(), abs=1e-5)


def with_layers_run(call):
    """What `call` gives, and the classes of the modules that ran for it."""
    classes = set()
    with register_module_forward_hook(lambda module, *_: classes.add(type(module))):
        return call(), classes


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_fast_paths_change_the_layers_and_not_the_scores(save_classifier, order, on_amd):
    folder = save_classifier("gpt2", hidden_size=256, initializer_range=0.05, num_labels=1)
    # Both live at once, so that neither may be handed the other's model.
    rewards = {fast: ClassifierReward(folder, device="cpu", fast_paths=fast) for fast in order}
    scores, layers = {}, {}
    for fast, reward in rewards.items():
        scores[fast], layers[fast] = with_layers_run(partial(reward, ["ab", "c"], ["cde", "f"]))
    _, as_loaded = with_layers_run(lambda: logits_alone(folder, "abcde"))
    assert layers[False] == as_loaded
    assert layers[True] != as_loaded
    assert scores[True] == pytest.approx(scores[False], abs=1e-5)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_the_env_hands_fast_paths_to_its_reward_model(save_classifier, fast_paths, on_amd):
    folder = save_classifier("gpt2")
    env = TextEnv(**text_settings(reward=folder, fast_paths=fast_paths))
    env.reset(seed=0)
    env.step(A)
    _, layers = with_layers_run(lambda: env.step(END))
    _, as_loaded = with_layers_run(lambda: logits_alone(folder, "a"))
    assert (layers != as_loaded) == fast_paths
