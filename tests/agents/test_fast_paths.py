"""Each shortcut of `LanguageAgent` is shown to run, and to give what `fast_paths=False` gives."""

import copy
import platform
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from helpers import (
    A,
    B,
    C,
    collect,
    letter_tokenizer,
    make_ppo,
    observe,
    text_envs,
    tiny_agent,
    tiny_model,
    weights_of,
)
from ppo_gym.agents import LanguageAgent
from ppo_gym.agents.language import fast_passes, precision, scoring
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.config.stages import DPOSettings, RewardModelSettings, SFTSettings
from ppo_gym.distributed import devices
from ppo_gym.models import causal_lm
from ppo_gym.models import onednn as onednn_layers
from ppo_gym.supervised.objectives import DPO, SFT, RewardModel

CPU = torch.device("cpu")
IDS = torch.tensor([[A, B, C, A], [C, C, B, A]])
WIDE = {"hidden_size": 256, "initializer_range": 0.02}  # the narrowest that goes to oneDNN
WIDE_BY_KIND = {"gpt2": WIDE, "llama": WIDE | {"intermediate_size": 256}}
PREFIX = "abcdefgabcd"  # times seven more rows, it is worth sharing
PREFIXED = [PREFIX + "a", PREFIX + "bc", PREFIX + "ggg"]


@pytest.fixture(params=[False, True], ids=["mkl", "onednn"])
def onednn(request, monkeypatch):
    """Whether the processor counts as one on which oneDNN pays."""
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn_layers, "onednn_pays", lambda: request.param)
    return request.param


def fast_and_plain(*args, **settings):
    fast, plain = (tiny_agent(*args, fast_paths=on, **settings) for on in (True, False))
    plain.load_state_dict(fast.state_dict())
    return fast, plain


def trunk_of(agent):
    model = agent.model.get_base_model() if agent.settings.lora_rank else agent.model
    return causal_lm.trunk_of(model)


def tokens_fed(agent):
    """Gets the number of tokens, padding included, in each pass of the policy's trunk."""
    counts = []
    trunk_of(agent).get_input_embeddings().register_forward_pre_hook(
        lambda _, args: counts.append(args[0].numel())
    )
    return counts


def calls_of_block(agent, index=0):
    """Not by a hook or a patch of the module, which would turn the fused forward off."""
    calls, mlp = [], causal_lm.blocks_of(trunk_of(agent))[index].mlp
    forward = type(mlp).forward
    members = {"forward": lambda self, x: calls.append(1) or forward(self, x)}
    mlp.__class__ = type("Counting", (type(mlp),), members)
    return calls


def whole_batch(experience):
    return experience.batch(np.arange(len(experience.rows)))


def scores_and_gradients(agent, experience):
    scores = agent.evaluate(whole_batch(experience), experience.actions)
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(sum(x.mean() for x in scores), weights)
    return [*scores, *(gradient.to_dense() for gradient in gradients)]


def assert_same_update(fast, plain, experience):
    torch.testing.assert_close(*(scores_and_gradients(x, experience) for x in (fast, plain)))


@torch.no_grad()
def play(agent, steps):
    """Acts greedily on each `{env: tokens}`, with one cache. Gives the results and their store."""
    cache, store, results = {}, agent.new_store(), []
    for step in steps:
        obs, env_ids = observe(*step.values(), length=128), np.array(list(step))
        results.append(agent.act(obs, env_ids, cache, True))
        store.add(obs, env_ids)
    return results, store


def structure_of(module):
    """All that a fast path may patch: each module's type and `forward`, each weight's strides."""
    modules = {name: (type(x), "forward" in vars(x)) for name, x in module.named_modules()}
    return modules | {name: weight.stride() for name, weight in module.named_parameters()}


# The switch


@pytest.mark.usefixtures("on_amd")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"train_blocks": 1, "critic": "separate"}),
        ("llama", {"train_blocks": 1, "precision": "bf16"}),
        ("gpt2", {"gradient_checkpointing": True}),
        ("llama", {"lora_rank": 2}),
    ],
)
def test_switched_off_they_leave_the_user_s_model_unpatched(kind, settings):
    model = tiny_model(kind, **WIDE_BY_KIND[kind])
    if "lora_rank" in settings:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    before, weights = structure_of(model), weights_of(model)
    assert not any("forward" in vars(module) for module in model.modules())
    settings = {"precision": "fp32"} | settings
    agent = LanguageAgent(model, letter_tokenizer(), fast_paths=False, **settings)
    assert structure_of(model) == before
    list(make_ppo(text_envs(), agent).iterate())
    assert not torch.equal(weights_of(model), weights)
    assert structure_of(model) == before
    if agent.critic.trunk is not None:
        assert structure_of(agent.critic.trunk) == structure_of(model.base_model)
    LanguageAgent(model, letter_tokenizer(), **settings)
    assert structure_of(model) != before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("train_blocks", ["all", 1])
def test_switched_off_every_pass_is_a_plain_one(train_blocks, precision):
    model, passes, patched = tiny_model(), [], []
    model.transformer.register_forward_hook(lambda _, args, output: passes.append(len(output)))

    def note_patches(module, args):
        is_sparse = isinstance(module, nn.Embedding) and module.sparse
        patched.append(is_sparse or bool({"forward", "weight"} & vars(module).keys()))

    for module in model.modules():
        module.register_forward_pre_hook(note_patches)
    settings = {"train_blocks": train_blocks, "precision": precision, "fast_paths": False}
    agent = LanguageAgent(model, letter_tokenizer(), **settings)
    envs = text_envs(prompts=PREFIXED, max_prompt_tokens=16)
    list(make_ppo(envs, agent, num_minibatches=1).iterate())
    assert set(passes) == {1}  # the hidden states and no cache, not even in a self-check
    assert set(patched) == {False}


def test_only_with_fast_paths_is_a_missing_cache_worth_a_warning():
    with pytest.warns(UserWarning, match="without a cache"):
        tiny_agent("mamba")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny_agent("mamba", fast_paths=False)
    assert not [warning for warning in caught if "cache" in str(warning.message)]


@pytest.mark.parametrize("fast_paths", [False, True])
def test_only_with_fast_paths_is_malloc_tuned(fast_paths, monkeypatch):
    calls = []
    monkeypatch.setattr(fast_passes, "keep_freed_memory", lambda: calls.append(1))
    tiny_agent(fast_paths=fast_paths)
    assert bool(calls) == fast_paths


def resident_mb():
    return int(Path("/proc/self/status").read_text("utf-8").split("VmRSS:")[1].split()[0]) / 1000


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is trimmed")
def test_a_long_rollout_gives_the_heaps_holes_back(monkeypatch):
    agent = tiny_agent()
    blocks = [torch.ones(25_000) for _ in range(4000)]
    del blocks[::2]  # 200 MB of holes
    before = resident_mb()
    monkeypatch.setattr(devices, "_GROWTH_BETWEEN_TRIMS", -(2**40))
    agent.act(observe([A, B]), np.arange(1), {}, True)
    assert resident_mb() < before - 100


def is_patched(module):
    return any(type(x).__module__ == onednn_layers.__name__ for x in module.modules())


@pytest.mark.parametrize("fast_paths", [False, True])
def test_the_switch_reaches_a_critic_model(fast_paths, save_classifier, on_amd):
    agent = tiny_agent(critic_model=save_classifier("gpt2", num_labels=1), fast_paths=fast_paths)
    assert is_patched(agent.critic.trunk) == fast_paths


@pytest.mark.parametrize("fast_paths", [False, True])
def test_the_switch_reaches_the_supervised_stages(fast_paths, model_dir, on_amd):
    objectives = [
        SFT(model_dir, SFTSettings(fast_paths=fast_paths)),
        DPO(model_dir, DPOSettings(fast_paths=fast_paths)),
        RewardModel(model_dir, letter_tokenizer(), RewardModelSettings(fast_paths=fast_paths)),
    ]
    assert [is_patched(objective.model) for objective in objectives] == [fast_paths] * 3


def test_a_hook_on_a_layer_acts_in_sampling_too():
    agent = tiny_agent("llama", precision="fp32")
    agent.model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, x, y: 0 * y)
    assert precision.sampler_gap(agent, CPU) < 1e-5


def test_a_model_that_a_script_puts_in_is_the_one_that_acts():
    agent = tiny_agent()
    agent.model = copy.deepcopy(agent.model)
    _, report = make_ppo(text_envs(), agent, num_iterations=2, learning_rate=1e-2).iterate()
    assert report.metrics["losses/sampler_gap"] < 1e-4


# Layers


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_fast_layers_change_no_score_or_gradient(kind, onednn):
    agents = []
    for fast_paths in (True, False):
        model = tiny_model(kind, **WIDE_BY_KIND[kind])
        for weight in list(model.parameters())[4::2]:  # a mix of frozen and trained
            weight.requires_grad_(False)
        agents.append(
            LanguageAgent(model, letter_tokenizer(), precision="fp32", fast_paths=fast_paths)
        )
    fast, plain = agents
    assert (is_patched(fast), is_patched(plain)) == (onednn, False)
    assert_same_update(fast, plain, collect(text_envs(), plain))


@pytest.mark.usefixtures("on_amd")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_model_with_fast_layers_is_and_exports_the_plain_one(kind):
    fast, plain = fast_and_plain(kind, WIDE_BY_KIND[kind], train_blocks=1)
    assert structure_of(fast) != structure_of(plain)
    assert fast.frozen_fingerprint == plain.frozen_fingerprint
    fast.export("model")
    for model in (fast.model, AutoModelForCausalLM.from_pretrained("model")):
        torch.testing.assert_close(model(IDS).logits, plain.model(IDS).logits)


def gradient_error(fast, plain, experience):
    ours, exact = (
        torch.cat([x.flatten() for x in scores_and_gradients(agent, experience)[3:]])
        for agent in (fast, plain)
    )
    return (ours - exact).norm() / exact.norm()


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "lora_alpha": 3}])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_in_bf16_the_update_is_fused_too_and_follows_a_frozen_weight(kind, settings):
    fast = tiny_agent(kind, precision="bf16", **settings)
    plain = tiny_agent(kind, fast_paths=False, **settings)
    experience, own_code = collect(text_envs(), plain), calls_of_block(fast)
    for _ in range(2):  # the second time, copies of the first weights are stale
        for name, weight in plain.named_parameters():
            if "proj" in name:
                nn.init.normal_(weight, std=0.1)
        fast.load_state_dict(plain.state_dict())
        assert 0 < gradient_error(fast, plain, experience) < 0.05
    assert not own_code


def test_a_hook_on_the_trunk_is_not_skipped_and_inference_mode_leaves_nothing_behind():
    agent, outputs = tiny_agent("llama", precision="bf16", lora_rank=2), []
    experience = collect(text_envs(), agent)
    with torch.inference_mode():
        agent.act(observe([A, B]), np.arange(1), {}, True)
    fused = scores_and_gradients(agent, experience)
    trunk_of(agent).register_forward_hook(lambda *args: outputs.append(args[2]))
    torch.testing.assert_close(scores_and_gradients(agent, experience), fused, atol=0.05, rtol=0.05)
    assert len(outputs) == 1


def test_an_inactive_adapter_stays_inactive():
    def adapting(name):
        return LoraConfig(r=2, target_modules=[name], init_lora_weights=False)

    model = get_peft_model(tiny_model("llama"), adapting("q_proj"))
    model.add_adapter("other", adapting("v_proj"))
    expected = model.eval()(IDS).logits
    torch.testing.assert_close(LanguageAgent(model, letter_tokenizer()).model(IDS).logits, expected)


# The embeddings' gradient


@pytest.mark.parametrize("max_logits", [20, scoring.MAX_LOGITS])
def test_the_sparse_embedding_gradient_trains_like_the_dense_one(max_logits, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS", max_logits)

    def train(agent):
        """Gives whether the critic's table got sparse gradients, and the head a stand-in weight."""
        table, head = agent.model.get_input_embeddings(), agent.model.lm_head
        is_sparse, is_delayed = [], []
        critic_table = agent.critic.trunk.get_input_embeddings().weight
        critic_table.register_hook(lambda gradient: is_sparse.append(gradient.is_sparse))
        head.register_forward_hook(lambda *_: is_delayed.append(head.weight is not table.weight))
        # A smaller epsilon would make whole steps of the rounding in gradients that are nearly 0.
        settings = {"micro_batch_size": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-5}
        list(make_ppo(text_envs(), agent, **settings).iterate())
        assert not table.sparse  # between passes the model is a plain one
        assert head.weight is table.weight
        return any(is_sparse), any(is_delayed)

    fast, plain = fast_and_plain(config={"activation_function": "relu"}, critic="separate")
    assert train(fast) == (True, True)
    assert train(plain) == (False, False)
    torch.testing.assert_close(weights_of(fast), weights_of(plain))


def test_adam_clips_and_steps_a_sparse_gradient_like_a_dense_one():
    rows, results = 10_000, []  # enough for Adam to take the table in several slices
    for sparse in (True, False):
        torch.manual_seed(0)
        table = nn.Embedding(rows, 4, sparse=sparse)
        adam, norms = Optimizer(table, max_grad_norm=0.5), []
        for ids in ([0, rows - 1, rows - 1, 3], [rows // 2] * 2, [rows - 1]):
            table(torch.tensor(ids)).square().sum().backward()
            norms.append(adam.step(0.1))
        results.append([norms, table.weight, adam.tensors()])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


# The engine

KINDS = [
    ("gpt2", {}),
    ("gpt_neox", {}),
    ("gemma3_text", {"sliding_window": 3}),
    ("llama", {"num_key_value_heads": 1}),
    ("mistral", {"sliding_window": 3}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("qwen3", {}),
]


@pytest.mark.parametrize(
    ("second", "fed"),
    [
        ({0: [A, B, C], 1: [C, A]}, 2),  # one more token each
        ({0: [A, B, C, C], 1: [C, A, B]}, 4),  # two more each
        ({1: [C, A]}, 1),  # a row has finished
        ({0: [A, B, C, C, C], 1: [C, A]}, 4),  # one has had an answer
        ({0: [B, B, C], 1: [C, A]}, 4),  # an edit
        ({0: [A], 1: [C, A]}, 2),  # a reset
        ({0: [A, B], 1: [C]}, 2),  # no change
        ({1: [C, A], 2: [B, B]}, 3),  # a new row
        ({2: [B, B, A], 3: [B, B, A], 4: [B, B, C]}, 4),  # new rows that start alike
    ],
)
def test_a_row_costs_only_its_own_new_tokens(second, fed):
    fast, plain = fast_and_plain()
    steps, counts = [{0: [A, B], 1: [C]}, second], tokens_fed(fast)
    torch.testing.assert_close(play(fast, steps)[0], play(plain, steps)[0])
    assert sum(counts) == 3 + fed


@pytest.mark.parametrize("settings", [{"train_blocks": 1}, {"lora_rank": 2}])
@pytest.mark.parametrize(("kind", "config"), KINDS)
def test_rows_that_wait_jump_and_start_again_at_random(kind, config, settings):
    fast, plain = fast_and_plain(kind, config, **settings)
    for weight in fast.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.2)
    plain.load_state_dict(fast.state_dict())
    rng, rows, steps = np.random.default_rng(0), {env: [A, B] for env in range(5)}, []
    for _ in range(30):
        acting = rng.permutation(5)[: rng.integers(1, 6)].tolist()
        for env in acting:
            kept = rows[env] if rng.random() < 0.95 else rows[env][:2]
            rows[env] = kept + rng.integers(1, 8, rng.choice([1, 1, 1, 9])).tolist()
        steps.append({env: rows[env] for env in acting})
    counts, own_code = tokens_fed(fast), calls_of_block(fast)
    results, store = play(fast, steps)
    assert max(counts) <= 5 * 11
    assert bool(own_code) == (kind in ("gpt2", "gpt_neox", "gemma3_text"))  # the rest are fused
    torch.testing.assert_close(results, play(plain, steps)[0], atol=2e-5, rtol=0)
    batch = store.batch(np.arange(sum(map(len, steps))))
    torch.testing.assert_close(fast.value(batch), plain.value(batch))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}])
def test_copies_of_wide_layers_sample_as_the_layers_do(kind, settings):
    fast, plain = fast_and_plain(kind, WIDE_BY_KIND[kind], **settings)
    steps = [{0: [A] + [B] * n, 1: [A] + [C] * n} for n in range(3)]
    torch.testing.assert_close(play(fast, steps)[0], play(plain, steps)[0])


def test_long_prompts_are_read_in_chunks_and_still_replayed():
    fast, plain = fast_and_plain(train_blocks=1)
    tokens = np.random.default_rng(0).integers(1, 8, (64, 101)).tolist()
    steps = [{env: row[: n - env] for env, row in enumerate(tokens)} for n in (100, 101)]
    counts = tokens_fed(fast)
    results, store = play(fast, steps)
    assert len(counts) == 3
    assert max(counts) <= 4096
    torch.testing.assert_close(results, play(plain, steps)[0])
    batch, calls = store.batch(np.arange(128)), calls_of_block(fast)
    torch.testing.assert_close(fast.value(batch), plain.value(batch))
    assert not calls


def test_a_model_with_an_attention_of_its_own_keeps_its_own_cache():
    fast, plain = fast_and_plain("bloom")
    steps, counts = [{0: [A, B], 1: [C]}, {0: [A, B, C], 1: [C, A]}], tokens_fed(fast)
    torch.testing.assert_close(play(fast, steps)[0], play(plain, steps)[0])
    assert counts == [4, 2]


def test_the_values_given_while_acting_are_the_critic_s():
    fast, plain = fast_and_plain()
    results, store = play(fast, [{0: [A], 1: [B, C]}, {0: [A, B], 1: [B, C, A]}, {0: [A, B, C]}])
    values = torch.cat([value for _, _, value in results])
    assert values.all()
    torch.testing.assert_close(values, plain.value(store.batch(np.arange(5))))


# Packing


@pytest.mark.parametrize(("kind", "config"), KINDS)
def test_the_update_computes_no_padding_and_a_shared_start_once(kind, config):
    fast, plain = fast_and_plain(kind, config, critic="separate")
    experience = collect(text_envs(prompts=PREFIXED, max_prompt_tokens=16), fast)
    counts = tokens_fed(fast)
    assert_same_update(fast, plain, experience)
    sequences = whole_batch(experience).tokens
    assert counts == [len({tuple(x[: n + 1]) for x in sequences for n in range(len(x))})]


def test_nothing_is_reused_where_positions_depend_on_the_length():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    fast, plain = fast_and_plain("llama", {"rope_parameters": rope}, train_blocks=1)
    experience = collect(text_envs(prompts=PREFIXED, max_prompt_tokens=16), fast)
    counts, calls = tokens_fed(fast), calls_of_block(fast)
    assert_same_update(fast, plain, experience)
    assert counts == [whole_batch(experience).input_ids.numel()]
    assert len(calls) == 1


# The activation cache


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"critic": "separate"}])
@pytest.mark.parametrize(("kind", "config"), [("gpt2", {}), ("gemma3_text", {"sliding_window": 3})])
def test_replaying_the_frozen_blocks_changes_no_score_or_gradient(kind, config, settings):
    fast, plain = fast_and_plain(kind, config, train_blocks=1, **settings)
    collect(text_envs(), plain, group_size=2)
    experience = collect(text_envs(), fast, group_size=2)
    fast_calls, plain_calls = calls_of_block(fast), calls_of_block(plain)
    assert_same_update(fast, plain, experience)
    assert (len(fast_calls), len(plain_calls)) == (0, 1)


def test_episodes_of_an_earlier_rollout_are_computed_again():
    fast, plain = fast_and_plain(train_blocks=1)
    earlier = collect(text_envs(), fast)
    collect(text_envs(prompts=["gggg"]), fast)
    calls = calls_of_block(fast)
    assert_same_update(fast, plain, earlier)
    assert len(calls) == 1


def test_cached_activations_survive_rows_that_jump_finish_and_start_again():
    fast, plain = fast_and_plain("llama", train_blocks=1)
    steps = [
        {0: [A], 1: [B, C], 2: [A]},
        {0: [A, B, C], 1: [B, C, A], 2: [C, C]},
        {0: [A, B, C, A], 2: [C, C, B]},
        {2: [C, C, B, A, A]},
    ]
    _, store = play(fast, steps)
    calls = calls_of_block(fast)
    for rows in ([0, 1], range(9)):
        batch = store.batch(np.array(rows))
        torch.testing.assert_close(fast.value(batch), plain.value(batch))
    assert not calls


def test_blocks_that_a_script_unfreezes_are_not_replayed():
    agent = tiny_agent(train_blocks=1)
    before = agent.model.transformer.wpe.requires_grad_(True).weight.clone()
    list(make_ppo(text_envs(), agent).iterate())
    assert not torch.equal(agent.model.transformer.wpe.weight, before)


def test_a_block_that_shares_a_trained_weight_is_not_replayed():
    def build(fast_paths):
        model = tiny_model("llama", num_hidden_layers=3)
        model.model.layers[1].mlp = model.model.layers[2].mlp
        return LanguageAgent(
            model, letter_tokenizer(), train_blocks=1, precision="fp32", fast_paths=fast_paths
        )

    fast, plain = build(True), build(False)
    experience = collect(text_envs(), fast)
    first, shared = calls_of_block(fast, 0), calls_of_block(fast, 1)
    assert_same_update(fast, plain, experience)
    assert (len(first), len(shared)) == (0, 2)


def test_cached_activations_are_void_once_a_frozen_weight_changes():
    fast, plain = fast_and_plain(train_blocks=1)
    experience = collect(text_envs(), fast)
    nn.init.normal_(plain.model.transformer.wpe.weight)
    fast.load_state_dict(plain.state_dict())
    calls = calls_of_block(fast)
    assert_same_update(fast, plain, experience)
    assert len(calls) == 1


def test_the_trial_of_bf16_runs_the_frozen_blocks_in_both_passes():
    agent = tiny_agent(train_blocks=1)
    calls = calls_of_block(agent)
    precision.sampler_gap(agent, CPU, steps=3)
    assert len(calls) == 3 + 2
