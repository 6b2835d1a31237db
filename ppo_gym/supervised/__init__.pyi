from .objectives import bradley_terry_loss as bradley_terry_loss
from .objectives import dpo_loss as dpo_loss
from .stages import dpo as dpo
from .stages import reward_model as reward_model
from .stages import sft as sft
