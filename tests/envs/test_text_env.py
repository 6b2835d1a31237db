import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

from helpers import (
    END,
    PROMPTS,
    A,
    B,
    C,
    Script,
    collect,
    letter_tokenizer,
    make_ppo,
    share_of_a,
    text_envs,
    text_settings,
    tiny_agent,
    vector,
)
from ppo_gym import InputError
from ppo_gym.algorithm.advantages import gae
from ppo_gym.envs import TextEnv, TextVectorEnv


def play(actions, **settings):
    env = TextEnv(**text_settings(**settings))
    env.reset(seed=0)
    return [env.step(action) for action in actions][-1]


def tokens_of(obs):
    return obs["input_ids"][obs["attention_mask"] == 1].tolist()


def test_it_passes_check_env():
    env = gym.make("ppo_gym/Text-v0", **text_settings()).unwrapped
    check_env(env)
    assert env.observation_space["input_ids"].shape == (18,)


@given(st.integers(0, 2**32), st.lists(st.tuples(*[st.integers(0, 7)] * 3), max_size=20))
def test_the_vector_env_is_the_twin_of_three_single_ones(seed, actions):
    batched, singles = text_envs(3), vector(*(TextEnv(**text_settings()) for _ in range(3)))
    assert data_equivalence(batched.reset(seed=seed), singles.reset(seed=seed))
    for action in map(np.array, actions):
        assert data_equivalence(batched.step(action), singles.step(action))


def test_the_end_token_is_a_real_token_though_it_is_the_pad_token():
    obs, reward, terminated, truncated, info = play(
        [END], prompts=["a<end>b"], reward=lambda completions: [completions == [""]]
    )
    assert tokens_of(obs) == [A, END, B, END]
    assert (reward, terminated, truncated, info["ended"]) == (1, True, False, True)


def test_a_reply_of_the_end_token_alone_is_trained_on():
    agent = tiny_agent()
    experience = collect(text_envs(32), agent)
    alone = experience.ends[0]
    assert alone.any()
    assert experience.valid[0, alone].all()
    assert (experience.actions[:32][alone] == END).all()
    assert (experience.log_probs[0, alone] < 0).all()


def test_the_length_cap_terminates_and_scores():
    assert play([A] * 6)[1:4] == (1, True, False)
    assert play([A] * 6, no_end_penalty=0.25)[1] == 0.75
    assert play([A, A, A, END], no_end_penalty=0.25)[1] == 0.5


def test_returns_count_back_from_the_end_token():
    settings = text_settings(max_new_tokens=8, reward=lambda completions: [1.0])
    envs = vector(Script(TextEnv(**settings), [A, B, END]), Script(TextEnv(**settings), [A]))
    [report] = make_ppo(
        envs, tiny_agent(), gamma=0.5, gae_lambda=1, kl_coef=0, discount_by="step"
    ).iterate()
    returns = gae(report.rollout)[1]
    assert returns[:, 0].tolist() == pytest.approx([0.25, 0.5, 1, 0, 0, 0, 0, 0])
    assert returns[-1, 1] == pytest.approx(1)  # cut at the cap, and not bootstrapped


def test_a_wrapper_can_pay_in_mid_episode():
    class PayForC(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + 5 * (action == C), *rest

    envs = vector(Script(PayForC(TextEnv(**text_settings())), [B, C, END]))
    [report] = make_ppo(envs, tiny_agent(), gae_lambda=1, kl_coef=0).iterate()
    assert gae(report.rollout)[1].flatten().tolist() == pytest.approx([5, 5, 0], abs=1e-6)


def test_the_reward_sees_each_reply_once_and_no_filler():
    calls = []

    def reward(completions):
        calls.append(len(completions))
        return [0.0] * len(completions)

    experience = collect(text_envs(32, reward=reward), tiny_agent())
    assert len({episode.length for episode in experience.episodes}) > 2
    assert calls == [32]


def test_prompts_come_without_replacement_and_never_from_the_held_out_ones():
    envs = text_envs(2, eval_prompts=2)
    ppo = make_ppo(envs, tiny_agent(), eval_envs=envs.held_out(), num_iterations=2)
    trained = [episode.info["prompt"] for report in ppo.iterate() for episode in report.episodes]
    held_out = {episode.info["prompt"] for episode in ppo.evaluate().episodes}
    assert sorted([*trained, *held_out]) == sorted(PROMPTS)


def test_the_generation_config_adds_end_tokens(tmp_path):
    letter_tokenizer().save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[C]).save_pretrained(tmp_path)
    assert play([A, C], tokenizer=tmp_path)[4]["completion"] == "a"
    assert play([A, END], tokenizer=tmp_path)[2]
    assert not play([A, END], end_tokens=[B])[2]


def test_a_long_prompt_loses_its_beginning():
    with pytest.warns(UserWarning, match="max_prompt_tokens"):
        assert tokens_of(play([A], prompts=["aaabc"], max_prompt_tokens=2)[0]) == [B, C, A]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": []}, "empty"),
        ({"prompts": None}, "needs prompts="),
        ({"prompts": "missing.txt"}, "missing.txt"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"eval_prompts": 6}, "Cannot hold out 6 of 6"),
        ({"end_tokens": [8]}, "below 8"),
        ({"max_turns": 2}, "needs a dialogue"),
        ({"model": "gpt2"}, 'no setting "model"'),
        ({"reward": 3}, "must be a function"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        text_envs(**settings)


def test_long_prompts_are_counted_aloud():
    with pytest.warns(UserWarning, match=r"2 of 3 prompts are over max_prompt_tokens \(2\)"):
        text_envs(prompts=["abc", "ab", "abcd"], max_prompt_tokens=2)


def test_many_prompts_are_tokenised_on_demand():
    tokenizer, calls = letter_tokenizer(), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: calls.append(text) or encode(text, **options)
    text_envs(4, tokenizer=tokenizer, prompts=["a"] * 100_000).reset(seed=0)
    assert len(calls) == 1000 + 4


def test_the_default_prompt_limit_fits_the_model_s_context(model_dir):
    envs = TextVectorEnv(1, tokenizer=model_dir, prompts=["a"], reward=share_of_a)
    assert envs.single_observation_space["input_ids"].shape == (128,)
