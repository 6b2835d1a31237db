"""Taking chunks gives the rollout that stepping the Gymnasium env token by token gives."""

import random
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import (
    END,
    collect,
    letter_tokenizer,
    make_ppo,
    share_of_a,
    text_envs,
    tiny_agent,
    weights_of,
)
from ppo_gym.agents import LanguageAgent
from ppo_gym.envs import TextEnv, TextVectorEnv

pytestmark = pytest.mark.filterwarnings("ignore::ppo_gym.errors.InputWarning")


def game(turns, delay=0.0, masks=False):
    class Game:
        def start(self, rng):
            self.rng, self.left = rng, int(rng.integers(1, turns + 1))
            return "abc"[: rng.integers(1, 4)]

        def respond(self, reply):
            time.sleep(delay * random.SystemRandom().random())
            self.left -= 1
            answer = "g" * int(self.rng.integers(1, 5))
            return (answer if self.left else None), reply.count("a") + self.rng.random()

    class Masked(Game):
        def legal_replies(self):
            return [None, ["a", "bc"], ["d", "de", "f"]][self.rng.integers(3)]

    return Masked if masks else Game


def observations(buffer):
    """What each valid step saw, and could choose from."""
    batch = buffer.batch(np.arange(len(buffer.rows)))
    seen = [
        batch.input_ids[s, : p + 1].tolist()
        for s, p in zip(batch.sequence, batch.position, strict=True)
    ]
    return seen, None if batch.allowed is None else batch.allowed.tolist()


def assert_same(ours, theirs):
    for name in ("valid", "ends", "actions", "rewards", "discounts", "needs_bootstrap", "group"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    assert (ours.mid_turn is None) == (theirs.mid_turn is None)
    assert ours.mid_turn is None or torch.equal(ours.mid_turn, theirs.mid_turn)
    torch.testing.assert_close(ours.log_probs, theirs.log_probs, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.values, theirs.values, atol=1e-4, rtol=0)
    for key in ("completion", "ended", "was_cut", "cut_by", "exclude_episode"):
        assert [x.get(key) for x in ours.final_infos] == [x.get(key) for x in theirs.final_infos]
    if len(ours.rows):
        assert observations(ours) == observations(theirs)
        assert (ours.store.tokens(ours.rows) == theirs.store.tokens(theirs.rows)).all()


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    num_envs=st.integers(1, 6),
    rules=st.fixed_dictionaries(
        {
            "max_new_tokens": st.none() | st.integers(4, 12),
            "stop_strings": st.sampled_from([(), ("b",), ("ab", "gg")]),
            "max_turns": st.none() | st.integers(1, 3),
            "max_episode_tokens": st.none() | st.integers(5, 30),
            "history": st.booleans(),
            "turn_gamma": st.sampled_from([1.0, 0.5]),
            "reward": st.sampled_from([None, share_of_a]),
        }
    ),
    dialogue=st.builds(game, st.integers(1, 5), st.sampled_from([0, 0.004]), st.booleans()),
    top_k=st.sampled_from([None, 4]),
    as_they_come=st.booleans(),
    step_limit=st.none() | st.integers(1, 20),
)
def test_chunks_and_steps_give_the_same_rollout(
    seed, num_envs, rules, dialogue, top_k, as_they_come, step_limit
):
    agent = tiny_agent(top_k=top_k)
    rules |= {"tokenizer": letter_tokenizer(), "dialogue": dialogue}
    rules["tokenizer"].model_max_length = agent.longest_sequence
    config = {"async_rollouts": as_they_come, "episode_step_limit": step_limit}
    in_chunks = collect(TextVectorEnv(num_envs, **rules), agent, seed, **config)
    wrapped = gym.vector.VectorWrapper(TextVectorEnv(num_envs, **rules))
    assert_same(in_chunks, collect(wrapped, agent, seed, **config))
    singles = gym.vector.SyncVectorEnv([lambda: TextEnv(**rules)] * num_envs)
    assert_same(in_chunks, collect(singles, agent, seed, **config))


def test_by_default_no_observation_is_padded(monkeypatch):
    monkeypatch.setattr("ppo_gym.envs.text.observations.Observer.__call__", None)
    assert len(collect(text_envs(), tiny_agent()).episodes) == 8


def test_an_act_of_one_s_own_sees_every_step_and_trains_alike():
    rows = []

    class Watching(LanguageAgent):
        def act(self, obs, env_ids, cache, deterministic):
            rows.extend(env_ids)
            return super().act(obs, env_ids, cache, deterministic)

    plain, own = tiny_agent(), tiny_agent()
    own.load_state_dict(plain.state_dict())
    own.__class__, before = Watching, weights_of(plain)
    reports = [next(make_ppo(text_envs(), agent).iterate()) for agent in (plain, own)]
    assert len(rows) == reports[1].steps == reports[0].steps
    assert not torch.equal(before, weights_of(own))
    torch.testing.assert_close(weights_of(own), weights_of(plain))


def test_a_reply_does_not_depend_on_its_neighbours():
    agent = tiny_agent()
    few, many = (collect(text_envs(count, max_new_tokens=20), agent) for count in (2, 8))

    def replies(buffer):
        return {x.env: x.info["completion"] for x in buffer.trajectories if x.env < 2}

    assert replies(few) == replies(many)


def test_a_call_starts_while_other_replies_are_sampled():
    agent, is_called, tokens_after = tiny_agent(), threading.Event(), []
    sample = agent._next_tokens

    class Notes:
        def start(self, rng):
            return "a"

        def respond(self, reply):
            is_called.set()
            return None, 0.0

    def watched(cache, deterministic, sequences, *rest):
        if len(sequences) < 8:
            tokens_after.append(is_called.wait(30))
        return sample(cache, deterministic, sequences, *rest)

    agent._next_tokens = watched
    collect(TextVectorEnv(8, tokenizer=letter_tokenizer(), dialogue=Notes), agent)
    assert tokens_after
    assert all(tokens_after)


def test_under_async_rollouts_no_dialogue_waits_for_another():
    has_finished, made = threading.Event(), []

    class Race:
        def start(self, rng):
            made.append(self)
            self.left = 3
            return "a"

        def respond(self, reply):
            if self is made[0]:
                return None, float(has_finished.wait(30))
            self.left -= 1
            if not self.left:
                has_finished.set()
            return ("b" if self.left else None), 0.0

    envs = TextVectorEnv(2, tokenizer=letter_tokenizer(), dialogue=Race, max_new_tokens=2)
    assert collect(envs, tiny_agent(), async_rollouts=True).rewards.sum() == 1


def test_an_env_whose_time_limit_is_turned_off_plays_whole_episodes():
    envs = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=-1)
    assert len(next(make_ppo(envs, num_steps=None).iterate()).episodes) == 2


def test_trajectories_are_joined_and_filtered():
    ppo = make_ppo(text_envs(4, end_tokens=[END]), tiny_agent(), group_size=2)
    first = ppo.collector.next_rollout(iteration=3, progress=0.5)
    second = ppo.collector.collect(7, store=first.store)
    both = first.joined(second)
    assert both.group.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert {x.policy_version for x in both.trajectories} == {3}
    later = both.filtered(lambda trajectory: trajectory.group >= 2)
    assert torch.equal(later.actions, second.actions)
    assert (later.episodes, later.dropped) == (second.episodes, first.episodes)
    scores = ppo.agent.log_prob(later.batch(np.arange(len(later.rows))), later.actions)
    torch.testing.assert_close(scores, later.log_probs[later.valid], atol=1e-4, rtol=0)
