"""The run folder: its manifest, blocks, evaluation sets and locks. Reading it needs no JAX."""

from jaxattn.store.blocks import Arrays, Block, Contents, State
from jaxattn.store.cpu_threads import keep_cpu_threads
from jaxattn.store.environment import describe_environment
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.store.folder import RunFolder
from jaxattn.store.groups import GroupFolder
from jaxattn.store.locks import busy, writers, writing
from jaxattn.store.manifest import GroupRecord, Manifest, Member, Origin
from jaxattn.store.shards import WHOLE, Shard
from jaxattn.store.tables import COPY_DISTANCE, Table

__all__ = [
    "COPY_DISTANCE",
    "WHOLE",
    "Arrays",
    "Block",
    "Contents",
    "EvaluationSet",
    "GroupFolder",
    "GroupRecord",
    "Manifest",
    "Member",
    "Origin",
    "RunFolder",
    "Shard",
    "State",
    "Table",
    "busy",
    "describe_environment",
    "keep_cpu_threads",
    "writers",
    "writing",
]
