"""Branches that hold the main branch's weights, and branches that move, on a Hub of our own."""

import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
from language_models import save_model

import jaxattn
from jaxattn import InputError, pretrained

NAME = "lab/model"


class Hub:
    """Each commit is a folder. `downloads` has the names of the files that were downloaded."""

    def __init__(self, folder):
        self.folder = folder
        self.branches = {}
        self.lists_branches = True
        self.downloads = []

    def push(self, branch, seed):
        commit = hashlib.sha1(f"{branch} {seed}".encode()).hexdigest()
        self.branches[branch] = commit
        return save_model(self.folder / commit, seed)

    def reply(self, path):
        """The status, the headers and the body."""
        *_, revision, name = path.split("/")
        if name == "refs":
            refs = [{"name": b, "ref": b, "targetCommit": c} for b, c in self.branches.items()]
            body = json.dumps({"branches": refs, "tags": [], "converts": []}).encode()
            return (200 if self.lists_branches else 404), {}, body
        commit = self.branches.get(revision, revision)
        file = self.folder / commit / name
        if not file.is_file():
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        body = file.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Training ended at step 900, and the branch of step 10 wrongly has the same weights."""
    hub = Hub(tmp_path)
    for branch, seed in {"main": 9, "step900": 9, "step10": 9, "step20": 2}.items():
        hub.push(branch, seed)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.reply(self.path)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            hub.downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        yield hub
        server.shutdown()


def digest_of(folder):
    return pretrained.load(folder).digest()


def test_an_early_revision_with_mains_weights_is_refused_before_they_are_fetched(hub):
    with pytest.raises(InputError, match=r"step10 has the same .* went on to step900"):
        jaxattn.score(NAME, "Ana likes red. Ana", revisions=["step10"])
    assert "model.safetensors" not in hub.downloads
    assert pretrained.load(NAME, "step900").is_main
    assert pretrained.load(NAME, hub.branches["main"]).is_main
    assert not pretrained.load(NAME, "step20").is_main
    with pytest.warns(UserWarning, match="as the main branch"):
        pretrained.load(NAME, "step10", weights="model.safetensors")


def test_without_a_list_of_branches_the_series_says_which_is_early(hub, monkeypatch):
    hub.lists_branches = False
    with pytest.raises(InputError, match="went on to step20"):
        jaxattn.open_checkpoints(NAME, revisions=["step10", "step20"]).model(10)
    with pytest.warns(UserWarning, match="unless training ended there"):
        pretrained.load(NAME, "step10")
    pretrained.load(NAME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="unless training ended there"):
        pretrained.load(NAME, "step10")


def test_a_revisions_own_shards_are_read_in_place_of_mains_file(hub, tmp_path):
    right = save_model(tmp_path / "right", 1)
    folder = tmp_path / hub.branches["step10"]
    shutil.copy(right / "model.safetensors", folder / "model-1-of-1.safetensors")
    index = {"weight_map": {"all": "model-1-of-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert pretrained.load(NAME, "step10").digest() == digest_of(right)


@pytest.mark.peers
def test_pickled_weights_can_be_chosen_beside_safetensors(hub, tmp_path):
    import torch
    from safetensors.torch import load_file

    right = save_model(tmp_path / "right", 1)
    for branch in ("step10", "step20"):
        file = tmp_path / hub.branches[branch] / "pytorch_model.bin"
        torch.save(load_file(right / "model.safetensors"), file)
    with pytest.raises(InputError, match=r"pytorch_model\.bin instead.*--allow-pickle"):
        pretrained.load(NAME, "step10")
    assert pretrained.load(NAME, "step10", allow_pickle=True).digest() == digest_of(right)
    assert pretrained.load(NAME, "step20", allow_pickle=True).digest() != digest_of(right)
    with pytest.raises(InputError, match="never loaded unasked"):
        pretrained.load(NAME, "step20", weights="pytorch_model.bin")
    chosen = pretrained.load(NAME, "step20", allow_pickle=True, weights="pytorch_model.bin")
    assert chosen.digest() == digest_of(right)


def test_a_series_stays_at_the_commits_that_it_measured(hub, tmp_path):
    out = tmp_path / "out"
    revisions = ["step20", "step900"]
    commits = [hub.branches[branch] for branch in revisions]
    for step in (20, 900):
        series = jaxattn.open_checkpoints(NAME, "Ana likes", revisions=revisions, out=out)
        series.replay("weight_norms", [step])
    moved = hub.push("step20", 3)

    again = jaxattn.open_checkpoints(out).replay("weight_norms")
    assert again.commit.values.tolist() == commits
    assert again.digest.sel(step=20) == digest_of(tmp_path / commits[0])
    named_anew = jaxattn.open_checkpoints(NAME, "Ana likes", revisions=revisions, out=out)
    assert named_anew.replay("weight_norms").digest.sel(step=20) == digest_of(moved)
