"""Legal replies: sampling, the update and the reference all see the same mask."""

import numpy as np
import pytest
import torch

from helpers import (
    END,
    A,
    B,
    C,
    byte_tokenizer,
    chat_tokenizer,
    collect,
    letter_tokenizer,
    make_ppo,
    text_envs,
    tiny_agent,
    tiny_model,
)
from ppo_gym import InputError, InputWarning
from ppo_gym.agents.language import scoring
from ppo_gym.algorithm.advantages import gae
from ppo_gym.envs import TextEnv, TextVectorEnv

CHOICES = ["a", "ab", "bca", "bd"]


class Alternating:
    """Its first reply is restricted, and its second is free."""

    def start(self, rng):
        self.turn = 0
        return "g"

    def legal_replies(self):
        return None if self.turn else ["a", "bc"]

    def respond(self, reply):
        self.turn += 1
        return "f" if self.turn == 1 else None, float(self.turn == 2 or reply == "bc")


def dialogues(dialogue=Alternating, num_envs=8, **settings):
    settings = {"tokenizer": letter_tokenizer(), "max_new_tokens": 3} | settings
    return TextVectorEnv(num_envs, dialogue=dialogue, **settings)


def allowed(obs):
    return sorted(obs["allowed_ids"][obs["allowed_ids"] >= 0].tolist())


def test_the_mask_follows_the_reply():
    env = TextEnv(
        tokenizer=letter_tokenizer(), prompts=["g"], reward=lambda prompts: [0], choices=CHOICES
    )
    obs, _ = env.reset(seed=0)
    assert obs in env.observation_space
    assert allowed(obs) == [A, B]
    assert allowed(env.step(A)[0]) == [END, B]
    *_, terminated, _, info = env.step(END)
    assert (terminated, info["completion"], info["ended"]) == (True, "a", True)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_log_probs_are_of_the_masked_distribution(fast_paths, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS", 40)  # several chunks
    agent, model = tiny_agent(fast_paths=fast_paths), tiny_model().eval()
    buffer = collect(text_envs(32, prompts=["g"], choices=CHOICES), agent)
    assert {episode.info["completion"] for episode in buffer.episodes} <= set(CHOICES)
    first = model(torch.tensor([[7]])).logits[0, -1, [A, B]].log_softmax(0).detach()
    torch.testing.assert_close(buffer.log_probs[0], first[buffer.actions[:32] - A])
    log_prob, entropy, _ = agent.evaluate(buffer.batch(np.arange(len(buffer.rows))), buffer.actions)
    torch.testing.assert_close(log_prob, buffer.log_probs[buffer.valid])
    torch.testing.assert_close(entropy[0].detach(), -(first.exp() * first).sum())


@pytest.mark.parametrize("settings", [{}, {"num_steps": 4}, {"advantage": "grpo"}])
def test_a_dialogue_s_own_list_is_learned_with_the_reference_masked_too(settings):
    ppo = make_ppo(
        dialogues(num_envs=32), tiny_agent(), num_iterations=8, learning_rate=1e-2, **settings
    )
    first, *_, last = ppo.iterate()
    assert abs(first.metrics["objective/kl"]) < 1e-4 > last.metrics["losses/sampler_gap"]
    assert last.metrics["charts/episodic_return"] > 1.85


@pytest.mark.parametrize(
    ("tokenizer", "shown"), [(byte_tokenizer, "Go: up"), (chat_tokenizer, "a:up")]
)
def test_a_choice_is_spelled_as_the_model_would_write_it(tokenizer, shown):
    env = TextEnv(
        tokenizer=tokenizer(),
        prompts=["Go:"],
        reward=lambda prompts: [0],
        choices=["up"],
        render_mode="ansi",
    )
    obs, terminated = env.reset(seed=0)[0], False
    while not terminated:
        obs, _, terminated, _, info = env.step(*allowed(obs))
    assert env.render().endswith(shown)
    assert info["completion"] == "up"


def test_an_illegal_token_is_not_scored():
    env = TextEnv(tokenizer=letter_tokenizer(), dialogue=Alternating)
    env.reset(seed=0)
    with pytest.warns(InputWarning, match="allowed_ids"):
        assert env.step(C)[4]["exclude_episode"]


@pytest.mark.parametrize(
    ("legal", "message"),
    [
        ([], "at least one"),
        ("ab", "Give a list"),
        (["aaaa"], "max_new_tokens"),
        (["a", "a?"], "same tokens"),
    ],
)
def test_a_bad_list_is_named(legal, message):
    kind = type("Bad", (Alternating,), {"legal_replies": lambda self: legal})
    with pytest.raises(InputError, match=message):
        dialogues(kind).reset(seed=0)


@pytest.mark.parametrize("num_steps", [None, 30])
def test_turn_gamma_discounts_between_turns_and_not_between_tokens(num_steps):
    agent = tiny_agent()
    torch.nn.init.zeros_(agent.critic.head.weight)
    settings = {"kl_coef": 0.0, "gae_lambda": 1.0, "num_steps": num_steps}
    [report] = make_ppo(dialogues(turn_gamma=0.5), agent, **settings).iterate()
    returns = gae(report.rollout)[1]
    for env in range(8):
        end = int(report.rollout.ends[:, env].nonzero()[0])
        first = [1.5, 1.5] if report.rollout.rewards[1, env] and end > 1 else [0.5]
        assert returns[: end + 1, env].tolist() == first + [1] * (end + 1 - len(first))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_shortlist_of_logits_gives_the_plain_numbers(kind):
    results = []
    for fast_paths in (True, False):
        agent = tiny_agent(kind, train_blocks=1, fast_paths=fast_paths)
        buffer = collect(text_envs(choices=["ag", "ac", "g"]), agent)
        batch = buffer.batch(np.arange(len(buffer.actions)))
        assert (agent._shortlist(batch.allowed) is not None) == fast_paths
        scores = agent.evaluate(batch, buffer.actions)
        trained = [x for x in agent.parameters() if x.requires_grad]
        gradients = torch.autograd.grad(sum(scores).sum(), trained)
        results.append((buffer.actions, buffer.log_probs, scores, gradients))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
