"""What needs no Ray. tests/on_ray has the rest."""

import json
import os
import pickle
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from leanvlm import Engine, InputError
from leanvlm.integrations.ray import Answerer
from leanvlm.runtime.cluster import Cluster, Worker, cluster_of, keep_usage_private
from tests.toolkit.requesting import asking, batch_command, picture, requests, write_lines

pytestmark = pytest.mark.usefixtures("here")


def column(*values):
    own = np.empty(len(values), object)
    own[:] = values
    return own


def test_each_row_gets_the_engines_answer_or_its_own_error(llava):
    picture(0).save("0.png")
    picture(1).save(file := BytesIO(), "PNG")
    text = [{"role": "user", "content": "w40"}]
    batch = {
        "id": np.arange(6),
        "image": column("0.png", file.getvalue(), np.array(picture(2)), b"no image", None, "0.png"),
        "question": column("w30", None, None, None, None, None),
        "messages": column(None, None, None, None, json.dumps(text), None),
        "max_new_tokens": np.array([2, np.nan, np.nan, np.nan, np.nan, -1]),
    }
    out = Answerer(llava, question="w20 w21", options={"max_new_tokens": 4})(batch)
    engine, asked = Engine(llava), [(asking(0, "w30"), 2), (asking(1), 4), (asking(2), 4), (text, 4)]
    assert [*out["answer"][[0, 1, 2, 4]]] == [engine.answer(one, max_new_tokens=count).text for one, count in asked]
    assert [error.partition(":")[0] for error in out["error"]] == ["", "", "", "row 3", "", "row 5"]
    assert out["id"] is batch["id"] and out["new_tokens"].tolist() == [2, 4, 4, 0, 4, 0]


@pytest.mark.parametrize(("variable", "stored", "expected"), [(None, None, "0"), ("1", None, "1"), (None, True, None)])
def test_usage_statistics_are_off_unless_the_user_has_chosen(variable, stored, expected, here, monkeypatch):
    environment = {"RAY_USAGE_STATS_CONFIG_PATH": str(here / "config.json"), "RAY_USAGE_STATS_ENABLED": variable}
    monkeypatch.setattr(os, "environ", {name: value for name, value in environment.items() if value})
    if stored:
        (here / "config.json").write_text('{"usage_stats": true}')
    keep_usage_private()
    assert os.environ.get("RAY_USAGE_STATS_ENABLED") == expected


def test_a_worker_takes_a_gpu_or_the_smallest_machines_cores():
    nodes = [{"memory": 1}, {"CPU": 8.0, "GPU": 2.0}, {"CPU": 20.0, "GPU": 1.0}]
    assert cluster_of(nodes, "auto") == Cluster(3, {"num_gpus": 1})
    assert cluster_of(nodes, "cpu") == Cluster(3, {"num_cpus": 8})
    with pytest.raises(InputError, match="offers a core"):
        cluster_of(nodes[:1], "auto")


def test_a_workers_refusal_is_a_result(here):
    def start():
        raise InputError("another model")

    outcome = pickle.loads(Worker(start, str(here), Image.MAX_IMAGE_PIXELS)({"item": pickle.dumps(1)})["results"])
    assert isinstance(outcome, InputError) and str(outcome) == "another model"


def test_without_the_extra_it_says_how_to_get_it(cli, llava, monkeypatch):
    monkeypatch.setattr("leanvlm.runtime.cluster.find_spec", lambda name: None)
    write_lines(requests(1))
    status, _, said = cli(*batch_command(llava, "--ray", "auto"))
    assert status == 2 and 'pip install "ray[data]"' in said
