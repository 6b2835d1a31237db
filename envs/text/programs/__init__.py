"""Trains any code that talks to an OpenAI client. Its requests are the turns of an episode."""

from ppo_gym.envs.text.programs.responder import Programs

__all__ = ["Programs"]
