"""When is PPO worth its critic? Episodes to a score for PPO, GRPO and discounted returns.

    python experiments/when_the_critic_pays.py [TASK ...]

Each method tries the same learning rates on seed 0, and runs its best on three other seeds.
PPO has the library's defaults on every task. Discounted returns have a gamma for each.
"""

import json
import math
import sys
from statistics import fmean, median

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, PreTrainedTokenizerFast

from ppo_gym import PPO, PPOConfig
from ppo_gym.agents import LanguageAgent
from ppo_gym.envs import TextVectorEnv

METHODS = {"PPO": "gae", "GRPO": "grpo", "discounted returns": "reinforce"}
EPISODES, SCORE, SEEDS = 32, 0.8, (1, 2, 3)
DOORS = {"dog": "north", "pen": "south", "car": "east", "tea": "west"}
DOORS |= {"hat": "south", "sun": "east", "box": "west", "map": "north"}
WAYS = sorted(set(DOORS.values()))


class Echo:
    """One turn: say the word six times. The score is the share of the reply that does."""

    def start(self, rng):
        self.word = str(rng.choice(["dog", "pen"]))
        return self.word

    def respond(self, reply):
        return None, reply.split().count(self.word) / 6


class Quiz:
    """Ten questions, each paid at once. No answer changes what follows."""

    def start(self, rng):
        self.words = list(rng.choice(list(DOORS), 10))
        return f" {self.words[0]}"

    def respond(self, reply):
        is_right = reply.strip() == DOORS[self.words.pop(0)]
        return f" {self.words[0]}" if self.words else None, is_right / 10


class Rooms:
    """Six rooms, each with a sign. The wrong door leads back one room. Progress is paid at the
    end, after eight moves, so a room further on is worth more."""

    def start(self, rng):
        self.rng, self.room, self.moves = rng, 0, 0
        return self.describe()

    def describe(self):
        self.sign = str(self.rng.choice(list(DOORS)))
        return f" {self.room} {self.sign}"

    def respond(self, reply):
        self.room = max(0, self.room + (1 if reply.strip() == DOORS[self.sign] else -1))
        self.moves += 1
        return (None, self.room / 6) if self.room == 6 or self.moves == 8 else (self.describe(), 0)


class Opening:
    """One long turn, whose first word must name the sign's door. The rest counts for nothing."""

    def start(self, rng):
        self.sign = str(rng.choice(["dog", "pen"]))
        return self.sign

    def respond(self, reply):
        return None, float(reply.split()[:1] == [DOORS[self.sign]])


class Story:
    """One long turn: go on with a story in short sentences. Thirty-two full stops earn it all."""

    def start(self, rng):
        return f"Once upon a time there was a {rng.choice(list(DOORS))}"

    def respond(self, reply):
        return None, min(1, reply.count(". ") / 32)


def tiny(seed, has_critic):
    core = Tokenizer(
        models.WordLevel({x: i for i, x in enumerate([".", *DOORS, *WAYS, *"0123456"])}, ".")
    )
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=".")
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=len(tokenizer), **sizes))
    critic = "shared" if has_critic else "none"
    return LanguageAgent(model, tokenizer, critic=critic, precision="fp32")


def pretrained(seed, has_critic):
    """Its first preferences are strong and mean nothing, hence the temperature."""
    critic = "shared" if has_critic else "none"
    return LanguageAgent("EleutherAI/pythia-70m", critic=critic, train_blocks=2, temperature=4.0)


def writer(seed, has_critic):
    """Only the first 4,096 tokens are kept, because a head for all 50,000 is most of the cost."""
    name, size = "EleutherAI/pythia-14m", 4096
    spec = json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    vocab = {token: i for token, i in spec["model"]["vocab"].items() if i < size}
    merges = [(a, b) for a, b in spec["model"]["merges"] if {a, b, a + b} <= vocab.keys()]
    core = Tokenizer(models.BPE(vocab, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.resize_token_embeddings(size)
    return LanguageAgent(model, tokenizer, critic="shared" if has_critic else "none")


ONE_TURN = {"max_new_tokens": 6, "max_turns": 1}
MANY_TURNS = {"choices": WAYS, "max_new_tokens": 2, "max_turns": 10}
TOKENS_64 = {"max_new_tokens": 64, "max_turns": 1, "end_tokens": []}
TOKENS_128 = TOKENS_64 | {"max_new_tokens": 128}
# fmt: off
TASKS = {
    #           dialogue model       episode     gamma iterations  learning rates
    "echo":    (Echo,    tiny,       ONE_TURN,   1.0,  80,         (1e-3, 3e-3, 1e-2)),
    "opening": (Opening, tiny,       TOKENS_64,  1.0,  120,        (1e-3, 3e-3, 1e-2)),
    "story":   (Story,   writer,     TOKENS_128, 1.0,  20,         (1e-4, 3e-4, 1e-3)),
    "quiz":    (Quiz,    pretrained, MANY_TURNS, 0.25, 40,         (1e-4, 3e-4, 1e-3)),
    "rooms":   (Rooms,   tiny,       MANY_TURNS, 0.95, 80,         (1e-3, 3e-3, 1e-2)),
}
# fmt: on


def episodes_to_score(task, method, learning_rate, seed, most=math.inf):
    """Until the last 64 training episodes average the score. Infinite if they never do."""
    dialogue, new_agent, episode, gamma, iterations, _ = TASKS[task]
    agent = new_agent(seed, method == "PPO")
    envs = TextVectorEnv(EPISODES, tokenizer=agent.tokenizer, dialogue=dialogue, **episode)
    config = PPOConfig(
        advantage=METHODS[method],
        learning_rate=learning_rate,
        anneal_lr=False,
        num_iterations=iterations,
        kl_coef=0.0,
        log_kl=False,
        seed=seed,
        **({"gamma": gamma} if method == "discounted returns" else {}),
    )
    scores = []
    for report in PPO(envs, agent, config).iterate():
        scores += [episode.score for episode in report.episodes]
        if fmean(scores[-64:]) >= SCORE:
            return len(scores)
        if len(scores) >= most:
            break
    return math.inf


def best_rate(task, method):
    """The middle one goes first, and the others stop once they have lost."""
    low, middle, high = TASKS[task][-1]
    counts = {}
    for rate in (middle, high, low):
        counts[rate] = episodes_to_score(task, method, rate, 0, min([math.inf, *counts.values()]))
    return min(counts, key=counts.get)


if __name__ == "__main__":
    print("| task | method | learning rate | episodes, by seed | median |\n|---|---|---|---|---|")
    for task in sys.argv[1:] or TASKS:
        for method in METHODS:
            best = best_rate(task, method)
            counts = [episodes_to_score(task, method, best, seed) for seed in SEEDS]
            listed = "; ".join(f"{count:,}" for count in counts)
            print(f"| {task} | {method} | {best:g} | {listed} | {median(counts):,} |", flush=True)
