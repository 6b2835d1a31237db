"""The headings under which `train --help` and the manual list the flags."""

from collections.abc import Sequence
from functools import partial

from ppo_gym.cli.flags import Group
from ppo_gym.config.fields import Setting, Settings
from ppo_gym.config.spec import flags_of

_NAMES_BY_TOPIC = {
    "common": """env_id model prompts reward lora_rank max_new_tokens env_kwargs hidden_sizes
        norm_obs total_timesteps num_iterations num_envs learning_rate recipe seed run_dir
        config""",
    "run and evaluation": """preset jobs init_from stop_at_return eval_episodes eval_every
        eval_deterministic checkpoint_every keep_checkpoints log_to quiet trust_code""",
    "rollout": """num_steps group_size refill_groups episode_step_limit mask_truncated tasks
        opponent wrap vectorization_mode autoreset_mode""",
    "advantage": """advantage gamma gae_lambda discount_by adaptive_lambda recompute_advantages
        norm_adv norm_reward reward_bound""",
    "loss": "surrogate clip_coef clip_coef_high dual_clip ent_coef loss_reduction",
    "optimiser": """update_epochs num_minibatches lr_schedule anneal_lr warmup_iterations
        weight_decay adam_epsilon max_grad_norm target_kl""",
    "critic": """critic critic_model critic_keys vf_coef clip_vloss critic_lambda critic_epochs
        critic_rate_factor critic_learning_rate critic_warmup""",
    "KL penalty": "kl_coef kl_in adaptive_kl log_kl reference",
    "control network": """activation recurrent memory_size action_mask scale_actions log_std_init
        shared_trunk cnn norm_pixels grids""",
    "language model": "revision train_blocks lora_alpha lora_targets temperature top_k top_p",
    "prompt": """preview eval_prompts prompt_column encoding max_prompt_tokens system_prompt
        chat_template chat_template_kwargs""",
    "reply and reward": """end_tokens stop_strings choices keep_special_tokens reward_weights
        clip_reward length_penalty no_end_penalty overlong_share""",
    "dialogue and tool": """dialogue program tools mcp environment_factory response_template task
        wording history max_turns max_episode_tokens turn_gamma""",
    "slow or failing call": """call_timeout call_retries on_call_failure reward_workers
        dialogue_workers async_rollouts""",
    "speed and memory": """device num_threads precision cnn_precision micro_batch_size
        micro_batch_tokens gradient_checkpointing frozen_dtype fast_paths reward_device shard
        sampler sampler_folder sampler_timeout max_staleness""",
    "your own code": "agent agent_kwargs policy_loss estimator bonus auxiliary_loss optimizer",
}


def by_topic(kinds: Sequence[type[Settings]]) -> list[Group]:
    """All flags of these settings classes. Of two that share a name, the first is the flag."""
    owners = {name: kind for kind in reversed(kinds) for name in flags_of(kind)}
    groups = [
        Group(topic, owners.pop(name), partial(_is_named, name))
        for topic, names in _NAMES_BY_TOPIC.items()
        for name in names.split()
        if name in owners
    ]
    return groups + [Group("other", x, partial(_is_named, name)) for name, x in owners.items()]


def _is_named(name: str, declared: Setting) -> bool:
    return declared.name == name
