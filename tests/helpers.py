"""Tiny models, envs and agents that the tests build in milliseconds."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent, MLPAgent
from ppo_gym.envs import TextVectorEnv
from ppo_gym.rollout.collector import Collector

END, A, B, C = 0, 1, 2, 3
LETTERS = "abcdefg"
PROMPTS = ["a", "bc", "cab", "dddddddddd", "gfe", "ba"]


def letter_tokenizer(**options):
    """One token per letter, and an end token that is the pad token too, as in GPT-2."""
    vocabulary = {token: i for i, token in enumerate(["<end>", *LETTERS])}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.decoder = decoders.Fuse()
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, **special | options)


def byte_tokenizer(**options):
    """One token per byte, and one more for "ab": so a, b decodes and encodes to other ids."""
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, **{"eos_token": "<end>"} | options)


CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<over>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)


def chat_tokenizer():
    """Its template writes BOS, which it also adds itself, and ends a turn with <over>, not EOS."""
    tokenizer = byte_tokenizer(bos_token="<bos>", add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<over>"]})
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def tiny_config(kind="gpt2", **overrides):
    settings = {
        "vocab_size": len(LETTERS) + 1,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "bos_token_id": END,
        "eos_token_id": END,
        "pad_token_id": None,
        "initializer_range": 0.2,  # large enough for context and position to matter
    }
    if kind != "gpt2":
        settings |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    return AutoConfig.for_model(kind, **settings | overrides)


def tiny_model(kind="gpt2", **overrides):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(kind, **overrides))


def tiny_agent(kind="gpt2", config=None, tokenizer=None, **settings):
    model = tiny_model(kind, **config or {})
    settings = {"precision": "fp32"} | settings
    agent = LanguageAgent(model, tokenizer or letter_tokenizer(), **settings)
    if agent.critic is not None:
        nn.init.normal_(agent.critic.head.weight, std=0.05)  # at zero, any two values would agree
    return agent


def share_of_a(completions):
    return [text.count("a") / 6 for text in completions]


def text_settings(**overrides):
    return {
        "tokenizer": letter_tokenizer(),
        "prompts": PROMPTS,
        "reward": share_of_a,
        "max_new_tokens": 6,
        "max_prompt_tokens": 12,
    } | overrides


def text_envs(num_envs=8, **overrides):
    return TextVectorEnv(num_envs, **text_settings(**overrides))


def mlp_for(envs, **settings):
    return MLPAgent(envs.single_observation_space, envs.single_action_space, **settings)


def make_ppo(envs, agent=None, *, eval_envs=None, extend=None, **settings):
    config = PPOConfig(**{"num_iterations": 1, "quiet": True, "device": "cpu"} | settings)
    return PPO(envs, agent or mlp_for(envs), config, eval_envs=eval_envs, **extend or {})


def collect(envs, agent, seed=0, **settings):
    config = PPOConfig(**settings).resolved(getattr(agent, "defaults", {}))
    torch.manual_seed(seed)
    return Collector(envs, agent, config).collect(seed)


def weights_of(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def observe(*sequences, length=64):
    """Token sequences as a batched observation."""
    ids, mask = torch.zeros((2, len(sequences), length), dtype=torch.long)
    for row, tokens in enumerate(sequences):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = torch.tensor(tokens), 1
    return {"input_ids": ids, "attention_mask": mask}


class Script(gym.ActionWrapper):
    """Ignores the agent and plays these actions, then the last one for ever."""

    def __init__(self, env, actions):
        super().__init__(env)
        self.actions, self.played = actions, 0

    def reset(self, **kwargs):
        self.played = 0
        return super().reset(**kwargs)

    def action(self, action):
        self.played += 1
        return self.actions[min(self.played, len(self.actions)) - 1]


class Countdown(gym.Env):
    """Pays 1 a step for `length` steps. The observation is 10 times the steps taken."""

    observation_space = spaces.Box(0, 1000, (1,))

    def __init__(self, length=1, truncate=False, action_space=None, reward=1.0):
        self.length, self.truncate, self.reward = length, truncate, reward
        self.action_space = action_space or spaces.Discrete(2)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action)
        self.steps += 1
        done = self.steps == self.length
        obs = np.array([10 * self.steps], np.float32)
        info = {"steps": self.steps}
        return obs, self.reward, done and not self.truncate, done and self.truncate, info


def vector(*envs, mode="NextStep"):
    return gym.vector.SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)


class KnownValues(nn.Module):
    """An agent as a user would write it. Its value is the observation."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))
        self.critic = nn.Linear(1, 1)
        nn.init.ones_(self.critic.weight), nn.init.zeros_(self.critic.bias)
        self.seen = []

    def policy(self, obs):
        return torch.distributions.Categorical(logits=self.logits.expand(len(obs), 2))

    def act(self, obs, env_ids, cache, deterministic):
        actions = self.policy(obs).mode if deterministic else self.policy(obs).sample()
        return actions, self.policy(obs).log_prob(actions)

    def evaluate(self, batch, actions):
        return self.policy(batch).log_prob(actions), self.policy(batch).entropy(), self.value(batch)

    def value(self, batch):
        return self.critic(batch).squeeze(-1)

    def update_statistics(self, batch):
        self.seen += batch.flatten().tolist()


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def play(envs, replies, seed=0):
    """One whole episode of each env, from lists of tokens. Gives each one's score and last info."""
    envs.reset(seed=seed, options={"may_idle": True})
    left = [list(reply) for reply in replies]
    scores, finals = np.zeros(envs.num_envs), {}
    waiting = np.zeros(envs.num_envs, bool)
    while len(finals) < envs.num_envs:
        actions = [0 if waiting[i] or i in finals else x.pop(0) for i, x in enumerate(left)]
        _, rewards, terminated, _, infos = envs.step(actions)
        scores += rewards
        waiting = infos.get("waiting", np.zeros_like(waiting))
        for i in terminated.nonzero()[0]:
            finals[i] = {
                k: v[i]
                for k, v in infos.items()
                if infos.get(f"_{k}", [0] * 99)[i] and not isinstance(v, dict)
            }
    return scores.tolist(), [finals[i] for i in range(envs.num_envs)]
