"""What a text episode reports when it ends. Free of torch and transformers."""

from typing import Any, TypedDict


class ReplyInfo(TypedDict, total=False):
    """The `info` of a text episode's last step."""

    prompt: str
    """The whole prompt, even if the model saw less. Several messages read `[role] content`."""
    completion: str
    """The reply, without its end token or stop string. In a dialogue of several turns, all replies
    and answers as `[role] content`."""
    messages: list[dict[str, Any]]
    """With a dialogue or tools: the whole conversation, with its tool calls."""
    answers: list[tuple[int, str]]
    """With a dialogue or tools: what was answered, each with the number of steps before it."""
    is_success: bool
    """If the dialogue has one."""
    task_score: float
    """The return without the penalties for length."""
    ended: bool
    """The last reply stopped on an end token or a stop string, and not for lack of tokens."""
    ran_out: bool
    """The opposite, under the name that PPO knows."""
    extra: dict[str, str]
    """Text that rewards passed to `log_extra`, by column. Only in an env with a reward."""
    metrics: dict[str, float]
    """Each reward's unweighted score as `rewards/<name>`, and what rewards passed to `log_metric`
    as `logged/<name>`. With tools, `tools/calls` and `tools/errors` too."""
    exclude_episode: bool
    """There, and True, if every reward gave None, or if a call failed and was skipped. The episode
    then stays out of the update."""
    start_id: str
    """The same for episodes on one prompt or, in a dialogue, from one seed."""
