"""What the tests of the report share."""

import itertools
import json
import re
import shutil

import numpy as np
import xarray as xr
from my_lab import Largest
from support import train

from jaxattn import report

HOSTILE = "</script><img src=x onerror=alert(1)><b>&amp;%{x}"


class Shouting(Largest):
    @property
    def vocabulary(self):
        return [*"0123456789", "<b>?</b>"]

    def describe(self, example):
        return HOSTILE


def data_of(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text())[1])


def troubled_page(folder):
    """Hostile text, a member that diverges, one that is half trained and one that has not begun."""
    folder = folder / "<i>run"
    changes = {"task": Shouting(), "checkpoint.every": 25, "train.clip_norm": None, "sweep": None}
    changes |= {"sweep.train.learning_rate": [1e-2, 1e30, 2e-2, 3e-2], "train.group_size": 1}
    run = train(folder, changes)
    shutil.rmtree(max(folder.glob("groups/2/0*")))
    shutil.rmtree(folder / "groups" / "3")
    for member in (2, 3):
        (folder / "phases" / f"{member}.json").unlink()
    return report.write_report(run, folder / "report.html")


def trajectory(steps=3, layers=8, heads=2, planes=4, length=5):
    """Shaped like the results of `jaxattn.score`."""
    sizes = {"member": 1, "step": steps, "prompt": 1, "layer": layers, "head": heads}
    sizes |= {"plane": planes, "position": length, "rank": 5}
    axes = dict.fromkeys(["positional", "symbolic"], "layer head")
    axes |= {f"plane_{name}": "layer head plane" for name in ("positional", "symbolic", "share")}
    axes |= {"attention": "prompt layer head position", "answer_probability": "prompt"}
    axes |= {
        "plane_angle": "plane",
        "top_log_probability": "prompt rank",
        "top_token": "prompt rank",
    }
    axes |= dict.fromkeys(["token_id", "token"], "prompt position")
    dims = {name: ["member", "step", *inner.split()] for name, inner in axes.items()}
    draw = np.random.default_rng(0).random
    scores = xr.Dataset({name: (dims[name], draw([sizes[d] for d in dims[name]])) for name in dims})
    scores["answer"] = "prompt", ["b"]
    scores["answer_is_given"] = "prompt", [True]
    scores.attrs["prompt_count"] = 1
    return scores.assign_coords(
        step=np.arange(steps) * 1000, checkpoint=("step", [HOSTILE] * steps), text=("prompt", ["a"])
    )


def controls(tab):
    return [tab.input_value(f"#{name}") for name in ("member", "at", "head")]


def boxes(tab, selector):
    script = (
        "(all) => all.map((one) => one.getBoundingClientRect().toJSON()).filter((box) => box.width)"
    )
    return tab.eval_on_selector_all(selector, script)


def overlap(some):
    def meet(one, other):
        ends = [("left", "right"), ("top", "bottom")]
        return all(max(one[a], other[a]) + 1.5 < min(one[b], other[b]) for a, b in ends)

    assert len(some) > 1
    return any(itertools.starmap(meet, itertools.combinations(some, 2)))


def click(tab, selector, across=0.5, down=0.5):
    tab.locator(selector).evaluate("(one) => one.scrollIntoView({block: 'center'})")
    box = tab.locator(selector).bounding_box()
    tab.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])
