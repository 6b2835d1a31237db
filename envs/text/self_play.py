"""Self-play in words: each seat of a game has an episode, and the others' moves answer it."""

from collections.abc import Mapping

from ppo_gym.data.chat.messages import as_messages
from ppo_gym.envs.games.match import SelfPlay
from ppo_gym.envs.games.table import Table, Turn, check_enough_envs, seating
from ppo_gym.envs.text.batch import EpisodeBatch
from ppo_gym.envs.text.episode import Response, TextEpisode
from ppo_gym.envs.text.task import TextTask
from ppo_gym.rollout.chunks import Outcome
from ppo_gym.rollout.env import ResetOptions


class SelfPlayBatch(EpisodeBatch):
    """A seat is `waiting` until its first turn, and from each of its moves until its next."""

    def __init__(self, task: TextTask, num_envs: int, self_play: SelfPlay) -> None:
        super().__init__(task.without_responders(), num_envs)
        self._new_game = self_play.new_game
        self._tables = [Table(self._new_game())]
        self.seats = len(self._tables[0].game.players)

    def start_in(self, seeds: Mapping[int, int | None], options: ResetOptions) -> None:
        super().start_in(seeds, options)
        for episode in self.playing.values():
            episode.waiting, episode.responders["seat"] = True, None
        seated = seating({env: x.seed for env, x in self.playing.items()}, self.seats)
        if len(seeds) == len(self._rngs):  # in a mix, a task may draw too few for a game
            check_enough_envs(seated, self.seats)
        self._tables += [Table(self._new_game()) for _ in range(len(self._tables), len(seated))]
        self._seated = dict(zip(self._tables, seated, strict=False))
        self._table_of = {env: table for table, envs in self._seated.items() for env in envs}
        self._sitting_out = [x for env, x in self.playing.items() if env not in self._table_of]
        for table, envs in self._seated.items():
            self._take(table, table.start(self.playing[envs[0]].seed))

    def recv(self, may_wait: bool) -> list[Outcome]:
        if not may_wait:
            return []
        outcomes, answers, self._answers = [], sorted(self._answers), {}
        for env in answers:
            table, episode = self._table_of[env], self.playing[env]
            if episode.has_failed:
                self._break_off(table, is_left_out=True)
            else:
                outcomes += self._take(table, table.play(episode.last_reply))
        self._task.release(self._sitting_out)
        outcomes += [Outcome(episode.env, 0.0, True, {}) for episode in self._sitting_out]
        self._sitting_out = []
        return outcomes + self._finish()

    def _take(self, table: Table, turns: list[Turn]) -> list[Outcome]:
        task, outcomes = self._task, []
        for turn in turns:
            episode = self.playing[self._seated[table][turn.seat]]
            if turn.is_last:
                episode.final_info = table.final_info(turn.seat)
                self._end(episode, turn.reward)
                continue
            text, episode.legal_replies = turn.observation
            if episode.steps:
                task.take_answer(episode, Response(as_messages(text, "user"), turn.reward))
            else:
                task.begin(episode, text)
            if episode.is_complete:  # it has no room or no turn left
                self._break_off(table, episode.has_failed)
            else:
                outcomes.append(Outcome(episode.env, episode.earned, False, task.turn_info()))
        if not turns or turns[-1].is_last:
            self._break_off(table, is_left_out=False)
        return outcomes

    def _break_off(self, table: Table, is_left_out: bool) -> None:
        for episode in map(self.playing.__getitem__, self._seated[table]):
            if not (episode.is_complete or episode.done or episode in self._sitting_out):
                episode.has_failed |= is_left_out
                self._end(episode, 0.0)

    def _end(self, episode: TextEpisode, reward: float) -> None:
        if episode.steps:
            self._task.take_answer(episode, Response([], reward))
        else:
            self._sitting_out.append(episode)
