import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import (
    END,
    A,
    B,
    C,
    byte_tokenizer,
    collect,
    letter_tokenizer,
    make_ppo,
    observe,
    text_envs,
    text_settings,
    tiny_agent,
    tiny_model,
    vector,
    weights_of,
)
from ppo_gym import InputError
from ppo_gym.agents import LanguageAgent
from ppo_gym.agents.language import scoring
from ppo_gym.envs import TextEnv


def batch_of(agent, *sequences):
    """Every prefix of each sequence as a step, with the token that follows it as the action."""
    store, actions = agent.new_store(), []
    for env, tokens in enumerate(sequences):
        for length in range(1, len(tokens)):
            store.add(observe(tokens[:length]), np.array([env]))
            actions.append(tokens[length])
    return store.batch(np.arange(len(actions))), torch.tensor(actions)


def plain_log_probs(model, tokens, temperature=1.0, vocabulary=8):
    logits = model(torch.tensor([tokens])).logits[0, :, :vocabulary]
    return (logits / temperature).log_softmax(-1)


def inputs_to(module):
    shapes = []
    module.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(tuple((*args, kwargs.get("input_ids"))[0].shape)),
        with_kwargs=True,
    )
    return shapes


@pytest.mark.parametrize("fast_paths", [False, True])
def test_log_probs_and_entropy_are_those_of_the_plain_model(fast_paths):
    agent, tokens = tiny_agent(temperature=0.7, fast_paths=fast_paths), [A, END, B, C, C, END]
    log_prob, entropy, _ = agent.evaluate(*batch_of(agent, tokens))
    plain = plain_log_probs(tiny_model().eval(), tokens, 0.7)[:-1]
    torch.testing.assert_close(log_prob, plain[range(5), tokens[1:]])
    torch.testing.assert_close(entropy, -(plain.exp() * plain).sum(1))


def test_the_sampler_agrees_with_the_trainer_and_the_reference():
    model, batches = tiny_model(resid_pdrop=0.5, attn_pdrop=0.5).train(), []
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)
    agent = LanguageAgent(model, letter_tokenizer(), temperature=0.7, precision="fp32").train()

    def loss(batch):
        batches.append(batch)
        return batch.log_prob

    [report] = make_ppo(
        text_envs(), agent, num_minibatches=1, extend={"policy_loss": loss}
    ).iterate()
    assert ((batches[0].log_prob - batches[0].old_log_prob).exp() - 1).abs().max() < 1e-4
    assert abs(report.metrics["objective/kl"]) < 1e-4


def test_padding_changes_no_log_prob_or_value():
    agent, short, long = tiny_agent(), [A, B, C], [C, B, A] * 10
    alone = agent.evaluate(*batch_of(agent, short))
    batched = agent.evaluate(*batch_of(agent, short, long))
    torch.testing.assert_close(alone, tuple(result[:2] for result in batched))
    acting_alone = agent.act(observe(short), np.arange(1), {}, True)[1]
    acting_batched = agent.act(observe(short, long), np.arange(2), {}, True)[1]
    torch.testing.assert_close(acting_alone, acting_batched[:1])


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_value_does_not_see_its_own_action(critic):
    agent = tiny_agent(critic=critic)
    values = [agent.evaluate(*batch_of(agent, [A, B, last, A]))[2] for last in (B, C)]
    assert torch.equal(values[0][:2], values[1][:2])
    assert values[0][2] != values[1][2]


def test_ids_beyond_the_tokenizer_have_no_probability():
    agent = tiny_agent(config={"vocab_size": 64})
    tokens = agent.act(observe(*[[A]] * 200), np.arange(200), {}, False)[0]
    log_prob, entropy, _ = agent.evaluate(*batch_of(agent, *[[A, token] for token in range(8)]))
    assert tokens.max() < 8
    assert log_prob.exp().sum().item() == pytest.approx(1)
    assert entropy.isfinite().all()


def test_the_loss_uses_the_sampled_ids_though_their_text_encodes_to_others():
    tokenizer, sampled = byte_tokenizer(), []
    agent = tiny_agent(config={"vocab_size": len(tokenizer)}, tokenizer=tokenizer)

    def reward(completions, completion_ids):
        sampled.extend(zip(completions, completion_ids, strict=True))
        return [0.0] * len(completions)

    experience = collect(text_envs(1, tokenizer=tokenizer, prompts=["x"], reward=reward), agent)
    [(text, ids)] = sampled
    assert tokenizer.encode(text) != ids
    assert experience.actions.tolist() == ids
    assert experience.batch(np.arange(len(ids))).input_ids[0, 1:].tolist() == ids[:-1]


def test_acting_feeds_one_token_per_live_row_and_the_update_is_one_pass():
    agent = tiny_agent()
    trunk, head = inputs_to(agent.model.base_model), inputs_to(agent.model.lm_head)
    experience = collect(text_envs(), agent)
    live = experience.valid.sum(1).tolist()
    assert live[-1] < 8
    assert trunk[1 - len(live) :] == [(1, rows) for rows in live[1:]]
    trunk.clear(), head.clear()
    agent.evaluate(experience.batch(np.arange(sum(live))), experience.actions)
    assert len(trunk) == 1
    assert head == [(1, sum(live), 16)]


@pytest.mark.parametrize("fast_paths", [False, True])
def test_logits_in_chunks_give_the_same_gradient(fast_paths, monkeypatch):
    def gradient():
        agent = tiny_agent(fast_paths=fast_paths)
        head = inputs_to(agent.model.lm_head)
        sum(agent.evaluate(*batch_of(agent, [A, B, C, A, B, C, A, B]))).sum().backward()
        return max(shape[1] for shape in head), [weight.grad for weight in agent.parameters()]

    rows, whole = gradient()
    monkeypatch.setattr(scoring, "MAX_LOGITS", 3 * 8)
    chunk_rows, chunked = gradient()
    assert (rows, chunk_rows) == (7, 3)
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_only_the_top_blocks_are_trained_and_nothing_frozen_is_copied(critic):
    agent = tiny_agent(train_blocks=1, critic=critic)
    before = {name: weight.clone() for name, weight in agent.model.named_parameters()}
    ppo = make_ppo(text_envs(), agent)
    list(ppo.iterate())
    changed = {n for n, w in agent.model.named_parameters() if not torch.equal(w, before[n])}
    assert changed == {name for name in before if ".h.1." in name}
    assert set(ppo.reference.tensors) == {f"model.{name}" for name in changed}
    frozen = [weight for weight in agent.parameters() if not weight.requires_grad]
    assert len(frozen) == len(before) - len(changed)


def test_a_separate_critic_sends_no_gradient_into_the_policy():
    agent = tiny_agent(critic="separate")
    agent.evaluate(*batch_of(agent, [A, B, C]))[2].sum().backward()
    assert all(weight.grad is None for weight in agent.model.parameters())
    assert all(weight.grad is not None for weight in agent.critic.parameters())


class LastThreeTokens(gym.ObservationWrapper):
    def observation(self, obs):
        mask = obs["attention_mask"].copy()
        mask[: max(0, mask.sum() - 3)] = 0
        return obs | {"attention_mask": mask}


@pytest.mark.parametrize(
    ("wrapper", "num_steps"),
    [(gym.wrappers.RecordEpisodeStatistics, None), (LastThreeTokens, None), (gym.Wrapper, 6)],
)
def test_it_learns_on_a_sync_vector_of_wrapped_text_envs(wrapper, num_steps):
    envs = vector(*(wrapper(TextEnv(**text_settings())) for _ in range(16)))
    settings = {"num_steps": num_steps, "num_iterations": 25, "learning_rate": 5e-3}
    first, *_, last = make_ppo(envs, tiny_agent(), **settings).iterate()
    assert first.metrics["charts/episodic_return"] < 0.3
    assert last.metrics["charts/episodic_return"] > 0.8
    assert last.metrics["losses/sampler_gap"] < 1e-4


def test_three_prompts_train_32_envs():
    agent = tiny_agent()
    before = weights_of(agent.model)
    [report] = make_ppo(text_envs(32, prompts=["a", "b", "c"]), agent).iterate()
    assert len(report.episodes) == 32
    assert not torch.equal(weights_of(agent.model), before)


def test_what_does_not_fit_is_named():
    with pytest.raises(InputError, match="cannot observe Box"):
        make_ppo(gym.make_vec("CartPole-v1", 2), tiny_agent())
    with pytest.raises(InputError, match="the model's tokenizer has 8 tokens"):
        make_ppo(text_envs(tokenizer=byte_tokenizer()), tiny_agent())
    with pytest.raises(InputError, match="has 2 blocks"):
        tiny_agent(train_blocks=3)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        tiny_agent(config={"vocab_size": 6}).act(observe([7]), np.arange(1), {}, True)
    with pytest.raises(InputError, match="reads at most 128"):
        tiny_agent().act(observe([A] * 129, length=129), np.arange(1), {}, True)
