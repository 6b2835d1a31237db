import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from helpers import byte_tokenizer, chat_tokenizer, make_ppo, text_envs, tiny_agent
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
