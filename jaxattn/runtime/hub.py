"""A model's files, from a local folder or the Hugging Face Hub. None of them is run as code."""

import json
import os
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, extra
from jaxattn.runtime.paths import local_path, read_text

_MAX_JSON_BYTES = 10_000_000
SAFE_WEIGHTS = "model.safetensors", "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin", "pytorch_model.bin.index.json"


class ModelFiles:
    """Finds the files of one model, and downloads them if the model is on the Hub."""

    def __init__(
        self, source: str | os.PathLike, revision: str | None = None, commit: str | None = None
    ) -> None:
        """A `commit` is where the `revision` once pointed, and is used in its place."""
        path = local_path(source)
        self.source = str(source)
        self.revision = revision
        self.commit = commit
        self.folder = path if path.is_dir() else None
        looks_local = not isinstance(source, str) or source.startswith((".", "/", "~"))
        if not self.folder and (looks_local or os.path.lexists(path)):
            raise InputError(f"{source} is not a folder. Give the one that holds config.json.")
        if self.folder and revision:
            raise InputError(f"{source} is a local folder, so it has no revisions. Leave them out.")

    def find(self, name: str) -> Path | None:
        """Return the file of this name, or None if the model has none."""
        return self.first_of(name)

    def first_of(self, *names: str) -> Path | None:
        """Return the first of these files that the model has, or None.

        Offline, the cache may hold a later one and know nothing of those before it.
        """
        failures = []
        for name in names:
            try:
                path = self._fetch(name)
            except ConnectionError as error:
                failures.append(str(error))
                continue
            if path:
                return path
        if failures:
            raise InputError(failures[0])
        return None

    def optional_json(self, name: str) -> dict[str, Any]:
        """Read a JSON file. One that is absent, or is not cached when offline, counts as empty."""
        try:
            path = self._fetch(name)
        except ConnectionError:
            return {}
        return self.read_json(path) if path else {}

    def require(self, name: str, advice: str = "Is it a whole Hugging Face model?") -> Path:
        """Return the file of this name, or raise an error that ends with the `advice`."""
        path = self.find(name)
        if path is None:
            raise InputError(f"{self.source} has no {name}. {advice}")
        return path

    def read_json(self, path: Path) -> dict[str, Any]:
        """Read a file that must hold a JSON object."""
        try:
            content = json.loads(read_text(path, _MAX_JSON_BYTES))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not JSON ({error}). Save or fetch it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no JSON object. Save or fetch it again.")
        return content

    def shard_names(self, name: str) -> list[str]:
        """Return the files of weights that `name` stands for: itself, or those that it lists."""
        if not name.endswith(".json"):
            return [name]
        index = self.require(name)
        weight_map = self.read_json(index).get("weight_map", {})
        shards = sorted({str(shard) for shard in weight_map.values()})
        if not shards or any(Path(shard).name != shard for shard in shards):
            raise InputError(f"{index} must list files of its own folder under weight_map.")
        if name in SAFE_WEIGHTS and not all(shard.endswith(".safetensors") for shard in shards):
            raise InputError(f"{index} must list .safetensors files. Save or fetch it again.")
        return shards

    def is_on_main(self, name: str) -> bool:
        """Return whether the main branch has any of these same weights, without a download."""
        if not self.has(name):
            return False
        for shard in self.shard_names(name):
            etag = self._etag(shard, self.commit or self.revision)
            if etag is not None and etag == self._etag(shard, "main"):
                return True
        return False

    def has(self, name: str) -> bool:
        """Return whether the Hub says that this revision has the file, without a download."""
        return self._etag(name, self.commit or self.revision) is not None

    def branches(self) -> list[str] | None:
        """Return the names of all branches and tags, or None if the Hub does not list them."""
        hub = extra("huggingface_hub")
        try:
            refs = hub.list_repo_refs(self.source)
        except Exception:  # Offline, or through a mirror that serves only files.
            return None
        return [ref.name for ref in (*refs.branches, *refs.tags)]

    def _etag(self, name: str, revision: str | None) -> str | None:
        hub = extra("huggingface_hub")
        try:
            url = hub.hf_hub_url(self.source, name, revision=revision)
            return hub.get_hf_file_metadata(url).etag
        except Exception:  # There is no such file, or no network.
            cached = hub.try_to_load_from_cache(self.source, name, revision=revision)
        # The cache links each file to a blob that is named by its etag.
        if isinstance(cached, str) and Path(cached).is_symlink():
            return Path(cached).readlink().name
        return None

    def _fetch(self, name: str) -> Path | None:
        """Raise `ConnectionError` if neither the Hub nor the cache can say that the file exists."""
        if self.folder:
            local = self.folder / name
            return local if local.is_file() else None
        path = self._download(name)
        if path:  # The branch may move, so take every later file from the same commit.
            self.commit = path.parent.name
        return path

    def _download(self, name: str) -> Path | None:
        hub = extra("huggingface_hub")
        errors = extra("huggingface_hub.errors")
        revision = self.commit or self.revision
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=revision))
        except errors.GatedRepoError:
            problem = (
                "is gated. Accept its terms on its Hugging Face page, then run `hf auth login`"
            )
        except errors.RevisionNotFoundError:
            problem = f"has no revision '{revision}'. See the branches on its Hugging Face page"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = (
                "is neither a folder nor a model on the Hugging Face Hub. Check its name, or run "
                "`hf auth login` if it is private"
            )
        except errors.LocalEntryNotFoundError as error:
            cache_entry = hub.try_to_load_from_cache(self.source, name, revision=revision)
            if cache_entry is not None:  # The cache remembers that there is no such file.
                return None
            reason = _first_line(str(error.__cause__ or "offline"))
            raise ConnectionError(
                f"{self.source} cannot be fetched, and its {name} is not in the cache ({reason}). "
                "Check the name and the network, or give a local folder."
            ) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # A proxy's errors and time-outs are of its HTTP library.
            reason = _first_line(f"{type(error).__name__}: {error}")
            problem = f"cannot be fetched ({reason}). Check the name and the network"
        raise InputError(f"{self.source} {problem}.")


def _first_line(message: str) -> str:
    line, _, _ = message.strip().partition("\n")
    return line[:120]
