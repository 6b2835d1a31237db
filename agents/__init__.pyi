from .control.mlp import MLPAgent as MLPAgent
from .language.agent import LanguageAgent as LanguageAgent
