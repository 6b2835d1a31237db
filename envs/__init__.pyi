from .control.wrappers import ActionMask as ActionMask
from .control.wrappers import KeepEntries as KeepEntries
from .control.wrappers import MiniGridFeatures as MiniGridFeatures
from .text.classifier import ClassifierReward as ClassifierReward
from .text.dialogue import Dialogue as Dialogue
from .text.env import TextEnv as TextEnv
from .text.vector_env import TextVectorEnv as TextVectorEnv
