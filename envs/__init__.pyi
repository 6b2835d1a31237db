from .classifier import ClassifierReward as ClassifierReward
from .dialogue import Dialogue as Dialogue
from .text_env import TextEnv as TextEnv
from .text_vector_env import TextVectorEnv as TextVectorEnv
from .wrappers import ActionMask as ActionMask
from .wrappers import KeepEntries as KeepEntries
from .wrappers import MiniGridFeatures as MiniGridFeatures
