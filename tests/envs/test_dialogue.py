import asyncio
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from helpers import (
    END,
    A,
    B,
    C,
    Script,
    byte_tokenizer,
    chat_tokenizer,
    collect,
    letter_tokenizer,
    make_ppo,
    tiny_agent,
    vector,
)
from ppo_gym import InputError
from ppo_gym.algorithm import passes
from ppo_gym.algorithm.advantages import gae
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.envs import TextEnv, TextVectorEnv
from ppo_gym.envs.text.puzzles import Fields, Lookup


def tool(answer="gg", pay=(0.0, 1.0)):
    class Tool:
        def start(self, rng):
            self.turn, self.answer = 0, answer or "g" * rng.integers(1, 9)
            return "d" if answer else self.answer

        def respond(self, reply):
            self.turn += 1
            return self.answer if self.turn == 1 else None, pay[self.turn - 1]

    return Tool


def settings_for(dialogue, **overrides):
    settings = {"tokenizer": letter_tokenizer(), "max_new_tokens": 4, "max_prompt_tokens": 8}
    return settings | {"dialogue": dialogue, "max_episode_tokens": 40} | overrides


def play(actions, dialogue, **overrides):
    env = TextEnv(**settings_for(dialogue, render_mode="ansi", **overrides))
    env.reset(seed=0)
    return [env.step(action)[1:3] for action in actions], env.render()


@pytest.mark.parametrize("length", [2, 20])
def test_the_env_s_tokens_are_in_no_loss_kl_or_discount(length):
    sizes = []

    def loss(batch):
        sizes.append((len(batch.log_prob), len(batch.reference_log_prob)))
        return batch.log_prob

    envs = vector(Script(TextEnv(**settings_for(tool("g" * length))), [A, END, B, END]))
    ppo = make_ppo(envs, tiny_agent(), gamma=0.5, gae_lambda=1, extend={"policy_loss": loss})
    [report] = ppo.iterate()
    assert gae(report.rollout)[1].flatten().tolist() == pytest.approx(
        [1 / 2, 1 / 2, 1, 1], abs=1e-5
    )
    assert sizes == [(4, 4)]


def test_waiting_for_the_other_envs_changes_no_episode():
    """The batched env holds answers back until every reply is complete; single envs do not."""
    settings = settings_for(tool(None, pay=(0.25, 1.0)), length_penalty=0.01)
    batched = TextVectorEnv(12, **settings)
    singles = vector(*(TextEnv(**settings) for _ in range(12)))
    agent = tiny_agent()

    def act_on_a_hash(obs, *_):
        tokens = torch.tensor([hash(tuple(row.tolist())) % 3 for row in obs["input_ids"]])
        return tokens, -tokens.float()

    agent.act = act_on_a_hash
    [ours], [plain] = (
        make_ppo(envs, agent, learning_rate=1e-20).iterate() for envs in (batched, singles)
    )
    assert len({episode.length for episode in plain.episodes}) > 1
    assert [e.info for e in ours.episodes] == [e.info for e in plain.episodes]
    valid, steps = plain.rollout.valid, len(plain.rollout.valid)
    assert ours.steps == plain.steps
    for name in ("rewards", "values", "next_values", "ends", "valid"):
        found, expected = getattr(ours.rollout, name)[:steps], getattr(plain.rollout, name)
        torch.testing.assert_close(found[valid], expected[valid])


@pytest.mark.parametrize("num_steps", [None, 12])
def test_uneven_answers_on_a_sliding_window_model(num_steps):
    agent = tiny_agent("gemma2", {"sliding_window": 4})
    experience = collect(TextVectorEnv(8, **settings_for(tool(None))), agent, num_steps=num_steps)
    torch.testing.assert_close(
        experience.log_probs, passes.log_probs(agent, experience, PPOConfig().resolved())
    )


def test_the_cap_ends_the_turn_and_the_episode_goes_on():
    outcomes, text = play([A, A, A, A, B, END], tool(pay=(0.5, 1.0)))
    assert outcomes == [(0, False)] * 3 + [(0.5, False), (0, False), (1, True)]
    assert text == "daaaaggb<end>"


def test_the_turns_run_out():
    assert play([END], tool(pay=(0.5, 1.0)), max_turns=1) == ([(0.5, True)], "d<end>")


def test_an_answer_that_leaves_no_token_ends_the_episode():
    with pytest.warns(UserWarning, match="no room for a reply.*keeps its rewards"):
        assert play([END], tool(pay=(0.5, 1)), max_episode_tokens=3) == ([(0.5, True)], "d<end>")
    outcomes, text = play([END, C], tool(pay=(0.5, 1)), max_episode_tokens=4)
    assert (outcomes, text) == ([(0.5, False), (1, True)], "d<end>ggc")


@pytest.mark.parametrize("reply", ["X<over>", "XXXX"])
def test_an_answer_is_a_user_turn_of_the_template(reply):
    tokenizer = chat_tokenizer()
    ids = tokenizer.encode(reply, add_special_tokens=False)
    _, text = play(ids, tool(), tokenizer=tokenizer, max_prompt_tokens=20)
    assert text.endswith(f"a:{reply.removesuffix('<over>')}<over>\n<turn>u:gg<over>\n<turn>a:")


@pytest.mark.parametrize(("end", "kept"), [(".", "hi."), ("<end>", "hi"), ("<over>", "hi")])
def test_an_end_token_stays_in_the_history_if_it_is_ordinary_text(end, kept):
    tokenizer = chat_tokenizer()
    ids = tokenizer.encode("hi" + end, add_special_tokens=False)
    _, text = play(ids, tool(), tokenizer=tokenizer, max_prompt_tokens=20, end_tokens=ids[-1:])
    assert text.endswith(f"a:{kept}<over>\n<turn>u:gg<over>\n<turn>a:")


def test_a_reward_can_score_the_whole_dialogue_too():
    def turns(conversations, completions):
        assert completions == ["b"]
        return [len(conversation) for conversation in conversations]

    assert play([A, END, B, END], tool(), reward=turns)[0][-1] == (1 + 4, True)


def test_answers_run_side_by_side_however_unequal_the_replies():
    everyone, lengths = threading.Barrier(8, timeout=20), set()

    class Slow(tool()):
        def respond(self, reply):
            lengths.add(len(reply))
            everyone.wait()  # passes only if all eight are waiting at once
            return super().respond(reply)

    assert len(collect(TextVectorEnv(8, **settings_for(Slow)), tiny_agent()).episodes) == 8
    assert len(lengths) > 1


def test_async_answers_run_side_by_side():
    everyone = asyncio.Barrier(8)

    class Slow(tool()):
        async def respond(self, reply):
            await asyncio.wait_for(everyone.wait(), 20)
            return super().respond(reply)

    envs = TextVectorEnv(8, **settings_for(Slow, dialogue_workers=1))
    assert [episode.score for episode in collect(envs, tiny_agent()).episodes] == [1] * 8


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda self, reply: "text", "gave 'text' for the reply 'a'"),
        (lambda self, reply: (1.0, "text"), "Return an answer"),
        (lambda self, reply: (None, np.nan), "finite number"),
        (lambda self, reply: {}[reply], r"KeyError: 'a' at line \d+ of test_dialogue.py"),
    ],
)
def test_a_bad_response_is_named(respond, message):
    with pytest.raises(InputError, match=f"Faulty.*{message}"):
        play([A, END], type("Faulty", (tool(),), {"respond": respond}))


@pytest.mark.parametrize("env_id", ["ppo_gym/Fields-v0", "ppo_gym/Lookup-v0"])
def test_the_registered_dialogues_pass_check_env(env_id):
    options = {"tokenizer": byte_tokenizer(), "system_prompt": None, "max_prompt_tokens": 200}
    env = gym.make(env_id, **options).unwrapped
    check_env(env)
    assert len({env.reset(seed=seed)[0]["input_ids"].tobytes() for seed in range(20)}) == 20


def mean_return(kind, policy):
    total = 0.0
    for seed in range(1500):
        dialogue = kind()
        seen = [dialogue.start(np.random.default_rng(seed))]
        while seen[-1] is not None:
            answer, reward = dialogue.respond(policy(seen))
            seen, total = [*seen, answer], total + reward
    return total / 1500


def test_fields_pays_the_exact_answer_alone_and_a_guess_a_third():
    def values(seen):
        return dict(line.split(": ") for line in seen[0].splitlines()[:3])

    def right(seen):
        return values(seen)[seen[0].split("the ")[1].split("?")[0]]

    assert mean_return(Fields, right) == 1
    assert mean_return(Fields, lambda seen: right(seen) + ".") == 0
    assert mean_return(Fields, lambda seen: " ".join(values(seen).values())) == 0
    for i in range(3):
        assert mean_return(Fields, lambda seen, i=i: [*values(seen).values()][i]) < 0.37


def test_lookup_needs_the_directory_s_answer():
    def name(seen):
        return seen[0].split("need ")[1].split("'")[0]

    assert mean_return(Lookup, lambda seen: seen[1].split()[1] if seen[1:] else name(seen)) == 1
    assert 0.25 < mean_return(Lookup, lambda seen: "red" if seen[1:] else name(seen)) < 0.28
    assert mean_return(Lookup, lambda seen: seen[0]) == 0
    assert (
        mean_return(Lookup, lambda seen: f"{seen[1]} red dog" if seen[1:] else name(seen)) == 0.25
    )
