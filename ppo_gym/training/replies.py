"""What a run keeps of episodes that have a reply: statistics, samples and a line of JSON each."""

from itertools import pairwise
from statistics import fmean

from ppo_gym.escapes import for_json_line, for_markdown
from ppo_gym.rollout.buffer import Episode

_SAMPLES = 4


def with_replies(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if isinstance(episode.info.get("completion"), str)]


def reply_metrics(episodes: list[Episode], has_choices: bool = False) -> dict[str, float]:
    metrics = {"text/ended": fmean(bool(episode.info.get("ended")) for episode in episodes)}
    if has_choices:  # a few legal replies repeat by design
        return metrics
    replies = [episode.info["completion"] for episode in episodes]
    prompts = {str(episode.info.get("prompt")) for episode in episodes}
    pairs = [pair for reply in replies for pair in pairwise(reply.split())]
    # Per prompt, because a group that has found the one right answer has not collapsed.
    metrics["text/distinct_replies"] = min(1.0, len(set(replies)) / len(prompts))
    if len(pairs) >= 3 * len(replies):
        metrics["text/distinct_word_pairs"] = len(set(pairs)) / len(pairs)
    return metrics


def samples(episodes: list[Episode]) -> str:
    """A few, as Markdown."""
    return "\n\n".join(map(_sample, episodes[:: len(episodes) // _SAMPLES or 1][:_SAMPLES]))


def json_lines(episodes: list[Episode], **labels: object) -> bytes:
    rows = (
        {
            **labels,
            "score": episode.score,
            "length": episode.length,
            "ended": bool(episode.info.get("ended")),
            "prompt": episode.info.get("prompt"),
            "completion": episode.info["completion"],
            **{
                key: episode.info[key]
                for key in ("messages", "task", "player")
                if key in episode.info
            },
            **episode.info.get("metrics", {}),
            **{f"extra/{name}": value for name, value in episode.info.get("extra", {}).items()},
        }
        for episode in episodes
    )
    return "".join(map(for_json_line, rows)).encode(errors="replace")


def _sample(episode: Episode) -> str:
    parts = {"Prompt": episode.info.get("prompt", ""), "Reply": episode.info["completion"]}
    if extra := episode.info.get("extra"):
        parts["Logged"] = "\n".join(f"{name}: {value}" for name, value in extra.items())
    body = "\n\n".join(f"{title}:\n\n{for_markdown(text)}" for title, text in parts.items())
    return f"**Score {episode.score:.3g}.** {body}"
