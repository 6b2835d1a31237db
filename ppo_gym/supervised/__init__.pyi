from .commands import dpo as dpo
from .commands import reward_model as reward_model
from .commands import sft as sft
from .losses import bradley_terry_loss as bradley_terry_loss
from .losses import dpo_loss as dpo_loss
