"""Films one episode, as a GIF or an MP4."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_gym.errors import InputError, brief
from ppo_gym.runs.paths import check_new_file
from ppo_gym.spaces import Tree
from ppo_gym.writing import new_file

_SMALLEST_PICTURE = 200  # pixels on a side
_FASTEST_GIF = 25  # frames a second; viewers slow down a GIF that asks for many more


class Camera:
    """Checks that an env can be filmed to `path`, before any time goes into evaluating."""

    def __init__(self, path: Path, make_env: Callable[[], gym.Env]) -> None:
        self._path = check_new_file(path, "--video", (".gif", ".mp4"))
        self._is_gif = path.suffix.lower() == ".gif"
        if not self._is_gif and not importlib.util.find_spec("imageio_ffmpeg"):
            raise InputError("An .mp4 needs ffmpeg: pip install imageio-ffmpeg. Or name a .gif.")
        self._env = make_env()
        env_id = self._env.spec.id if self._env.spec else "The env"
        try:
            self._env.reset(seed=0)
            self._env.render()
        except gym.error.DependencyNotInstalled as error:
            raise InputError(f"{env_id} cannot be drawn: {error}") from error
        except Exception as error:  # each graphics library has its own way to fail
            raise InputError(
                f"{env_id} cannot be drawn here ({brief(error)}). Without a screen, MuJoCo needs "
                "the variable MUJOCO_GL=egl or MUJOCO_GL=osmesa."
            ) from error

    def film(self, act: Callable[[Tree], Tree], seed: int, most_steps: int) -> None:
        frames = map(_as_picture, islice(self._frames(act, seed), most_steps + 1))
        fps = self._env.metadata.get("render_fps") or 30
        write = _write_gif if self._is_gif else _write_mp4
        with new_file(self._path) as partial, self._env:
            write(frames, partial, fps)

    def _frames(self, act: Callable[[Tree], Tree], seed: int) -> Iterator[Any]:
        obs, _ = self._env.reset(seed=seed)
        yield self._env.render()
        terminated = truncated = False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = self._env.step(act(obs))
            yield self._env.render()


def _as_picture(frame: np.ndarray) -> np.ndarray:
    """MinAtar draws a pixel for each cell, in floats up to 1."""
    if frame.dtype.kind == "f":
        frame = (255 * frame.clip(0, 1)).round()
    scale = max(1, _SMALLEST_PICTURE // max(frame.shape[:2]))
    return frame.astype(np.uint8).repeat(scale, 0).repeat(scale, 1)


def _write_gif(frames: Iterator[np.ndarray], path: Path, fps: float) -> None:
    from PIL import Image

    stride = math.ceil(fps / _FASTEST_GIF)
    images = (Image.fromarray(frame) for frame in islice(frames, 0, None, stride))
    next(images).save(
        path, save_all=True, append_images=images, duration=1000 * stride / fps, loop=0
    )


def _write_mp4(frames: Iterator[np.ndarray], path: Path, fps: float) -> None:
    import imageio_ffmpeg

    first = next(frames)
    size = first.shape[1], first.shape[0]
    writer = imageio_ffmpeg.write_frames(
        str(path), size, fps=fps, macro_block_size=2, ffmpeg_log_level="error"
    )
    writer.send(None)
    writer.send(np.ascontiguousarray(first))
    for frame in frames:
        writer.send(np.ascontiguousarray(frame))
    writer.close()
