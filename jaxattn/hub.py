"""A model's files, from a local folder or the Hugging Face Hub. None of them is run as code."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, extra
from jaxattn.paths import local_path
from jaxattn.settings.files import read_text

_MAX_JSON_BYTES = 10_000_000
_SAFE = "model.safetensors", "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin", "pytorch_model.bin.index.json"


class _UnreachableError(InputError):
    """Neither the Hub nor the cache can say whether a file exists."""


class ModelFiles:
    """Finds the files of one model, and downloads them if the model is on the Hub."""

    def __init__(self, source: str | os.PathLike, revision: str | None = None) -> None:
        self.source, self.revision, path = str(source), revision, local_path(source)
        self.folder = path if path.is_dir() else None
        looks_local = not isinstance(source, str) or source.startswith((".", "/", "~"))
        if not self.folder and (looks_local or os.path.lexists(path)):
            raise InputError(f"{source} is not a folder. Give the one that holds config.json.")
        if self.folder and revision:
            raise InputError(f"{source} is a local folder, so it has no revisions. Leave them out.")

    def find(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        path = self._download(name)
        if path:  # The branch may move, so take every later file from the same commit.
            self.revision = path.parent.name
        return path

    def first_of(self, *names: str) -> Path | None:
        """Offline, the cache may hold a later one and know nothing of those before it."""
        doubts = []
        for name in names:
            try:
                if path := self.find(name):
                    return path
            except _UnreachableError as error:
                doubts.append(error)
        if doubts:
            raise doubts[0]
        return None

    def optional_json(self, name: str) -> dict[str, Any]:
        with suppress(_UnreachableError):
            return self.read_json(path) if (path := self.find(name)) else {}
        return {}

    def require(self, name: str, advice: str = "Is it a whole Hugging Face model?") -> Path:
        if path := self.find(name):
            return path
        raise InputError(f"{self.source} has no {name}. {advice}")

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(read_text(path, _MAX_JSON_BYTES))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not JSON ({error}). Save or fetch it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no JSON object. Save or fetch it again.")
        return content

    def shards(self, allow_pickle: bool = False) -> list[Path]:
        index = self.first_of(*_SAFE, *(_PICKLED if allow_pickle else ()))
        if index is None and allow_pickle:
            raise InputError(f"{self.source} has neither {_SAFE[0]} nor {_PICKLED[0]}.")
        if index is None:
            raise InputError(
                f"{self.source} has no {_SAFE[0]}. Pickled weights are never loaded unasked. If it "
                f"has a {_PICKLED[0]} that you trust, pass allow_pickle=True (--allow-pickle)."
            )
        if index.suffix != ".json":
            return [index]
        names = sorted(set(map(str, self.read_json(index).get("weight_map", {}).values())))
        if not names or any(Path(name).name != name for name in names):
            raise InputError(f"{index} must list files of its own folder under weight_map.")
        if index.name in _SAFE and not all(name.endswith(".safetensors") for name in names):
            raise InputError(f"{index} must list .safetensors files. Save or fetch it again.")
        return [self.require(name) for name in names]

    def is_on_main(self, shard: Path) -> bool:
        """Whether the main branch has this same file, as far as the Hub says."""
        hub = extra("huggingface_hub")
        with suppress(Exception):  # It is only for a warning.
            own, main = (
                hub.get_hf_file_metadata(hub.hf_hub_url(self.source, shard.name, revision=one)).etag
                for one in (self.revision, "main")
            )
            return own is not None and own == main
        return False

    def _download(self, name: str) -> Path | None:
        hub, errors = extra("huggingface_hub"), extra("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except errors.GatedRepoError:
            problem = (
                "is gated. Accept its terms on its Hugging Face page, then run `hf auth login`"
            )
        except errors.RevisionNotFoundError:
            problem = (
                f"has no revision '{self.revision}'. See the branches on its Hugging Face page"
            )
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = (
                "is neither a folder nor a model on the Hugging Face Hub. Check its name, or run "
                "`hf auth login` if it is private"
            )
        except errors.LocalEntryNotFoundError as error:
            cache_entry = hub.try_to_load_from_cache(self.source, name, revision=self.revision)
            if cache_entry is not None:  # The cache remembers that there is no such file.
                return None
            reason = str(error.__cause__ or "offline").strip().partition("\n")[0][:120]
            raise _UnreachableError(
                f"{self.source} cannot be fetched, and its {name} is not in the cache ({reason}). "
                "Check the name and the network, or give a local folder."
            ) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # A proxy's errors and time-outs are of its HTTP library.
            reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:120]
            problem = f"cannot be fetched ({reason}). Check the name and the network"
        raise InputError(f"{self.source} {problem}.")
