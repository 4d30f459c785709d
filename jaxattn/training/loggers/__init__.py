"""Live curves in other tools. They come from the stored blocks, so a failure loses nothing."""

from jaxattn.training.loggers.contract import Logbook, Logger
from jaxattn.training.loggers.tensorboard import TensorBoard
from jaxattn.training.loggers.wandb import WeightsAndBiases

__all__ = ["Logbook", "Logger", "TensorBoard", "WeightsAndBiases"]
