"""The benchmark's peers compute what we do."""

import sys
from itertools import product

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support import ROOT

import jaxattn
from jaxattn.runs.train import plan
from jaxattn.settings import nest
from jaxattn.training.step.batches import training_batch
from jaxattn.training.step.objective import objective_and_gradients

pytestmark = pytest.mark.peers
sys.path.insert(0, str(ROOT / "scripts"))


@pytest.mark.parametrize("preset", ["binding", "index"])
def test_peers_have_our_loss_gradients_and_updates(preset, tmp_path):
    from benchmarking import jobs, peer_batch_last, peer_model, peer_training

    group = plan(preset, {"train.warmup_steps": 2}, tmp_path).groups[1]
    job, device, programs = jobs.job_of([group], steps=3), jax.devices()[0], group.programs
    config, (params, _), peer = group.configs[1].filled(), job.members[1], job.models()[1]

    @jax.jit
    def ours(params):
        model = jaxattn.Model(
            config.model, programs.signature, nest(params), kernels=programs.kernels(training=True)
        )
        return objective_and_gradients(model, config, training_batch(config, 1), 1)

    (loss, _), gradients = jax.device_get(ours(params))
    their_loss = peer_model.loss_of(peer, *map(jobs.as_tensor, job.batches[0][:2]))
    their_loss.backward()
    np.testing.assert_allclose(their_loss.item(), loss, rtol=1e-5)
    for name, gradient in peer_model.converted(flatten_dict(gradients, sep=".")).items():
        np.testing.assert_allclose(peer.get_parameter(name).grad, gradient, atol=1e-6, rtol=1e-3)

    start = group.initial_state(device)
    (chunk,) = group.unroll(device, start, 0, 3)
    trained = {name: array[-1, 1] for name, array in chunk.params.values.items()}
    ways = peer_training.in_turn, peer_training.as_ensemble
    for way, kind in product(ways, (peer_model.Peer, peer_batch_last.BatchLastPeer)):
        theirs = way(job._replace(peer=kind), compiled=False)()[1]
        for name, weights in peer_model.converted(trained).items():
            np.testing.assert_allclose(theirs[name], weights, atol=config.train.learning_rate / 50)


def test_the_peer_of_a_whole_job_measures_and_saves_what_we_do(tmp_path):
    import torch
    from benchmarking import jobs, peer_model, peer_training

    changes = {"train.steps": 20, "checkpoint.every": 1, "evaluate.examples": 256, "sweep": None}
    run = jaxattn.train("index", changes, tmp_path / "run", progress=False)
    group = run._history().group(0)
    job = jobs.job_of([group], 20)._replace(duties=jobs.duties_of(group, tmp_path))
    peer_training.as_ensemble(job, compiled=False)()
    (saved,) = map(torch.load, tmp_path.glob("*.pt"))
    np.testing.assert_allclose(saved["results"][20][0], run.metrics.loss.sel(step=20), rtol=1e-4)
    for name, weights in peer_model.converted(flatten_dict(run.params(7), sep=".")).items():
        np.testing.assert_allclose(saved["params"][name][6, 0], weights, atol=1e-4)


def test_literal_scores_and_patching_with_hooks_agree_with_ours(tmp_path):
    from benchmarking import jobs, peer_probes

    changes = {"sweep": None, "model.layers": 2, "train.steps": 30, "evaluate.examples": 64}
    run = jaxattn.train("binding", changes, tmp_path, progress=False)
    peer, final = jobs.peer_of(run, 30, 0), run.metrics.isel(member=0, step=-1)
    literal = peer_probes.scores(peer, jobs.as_tensor(run.examples.tokens), 1e-4)
    np.testing.assert_allclose(literal, [final.positional, final.symbolic], atol=1e-4)
    effects = peer_probes.patch_map(peer, *jobs.patching_inputs(run, 0))
    np.testing.assert_allclose(effects, run.replay("patch", [30]).patch_effect[0, 0], atol=1e-5)
    edges = peer_probes.edge_map(peer, *jobs.patching_inputs(run, 0))
    ours = run.replay({"name": "edges", "method": "exact"}, [30]).edge_effect[0, 0]
    np.testing.assert_allclose(edges, ours, atol=1e-5)
