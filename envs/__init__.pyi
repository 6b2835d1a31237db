from .classifier import ClassifierReward as ClassifierReward
from .dialogue import Dialogue as Dialogue
from .text_env import TextEnv as TextEnv
from .text_vector_env import TextVectorEnv as TextVectorEnv
