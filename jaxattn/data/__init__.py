"""The user's own data: reading it from files or arrays, and knowing it by a digest."""

from jaxattn.data.encoded import Encoded, TaskData

__all__ = ["Encoded", "TaskData"]
