import json

import numpy as np
import pytest

from leanvlm import NoPruning, SparseVLM
from leanvlm.models.pruning.methods import METHODS, read_settings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "sparsvlm"}, "Did you mean 'sparsevlm'"),
        ({"method": None}, "Did you mean 'none'"),
        ({"retained_token": 64}, "Did you mean 'retained_tokens'"),
        ({"method": "none", "pruning_loc": [2]}, "Unknown none setting 'pruning_loc'"),
        ({"method": "none", "keep": 0.5}, "keeps every token"),
        *(({"keep": keep}, "keep must be a share") for keep in (0, -0.1, 1.5, 33, "0.3", True, float("nan"))),
        *(({"retained_tokens": tokens}, "from 1 to 576") for tokens in (0, -1, 577, 0.5, "64", True)),
        *(({"pruning_loc": layers}, "rising order") for layers in ([], [-1], [6, 2], [2, 2], [1.5], 2, "2,6")),
        ({"keep": 0.3, "retained_tokens": 64}, "both set the budget"),
        ({"prune_flag": False, "merge_flag": False}, "both false"),
        ({"merge_flag": "false"}, "true or false"),
        ({"renumber_positions": 1}, "true or false"),
        ({"heads": [[0]]}, "Also give those, as pruning_loc"),
        *(
            ({"pruning_loc": [2], "heads": heads}, "a list of different heads for each layer")
            for heads in (1, [1], [[]], [[-1]], [[1, 1]], [[0], [1]], ["1"], [[0.5]])
        ),
        ({"renumber_positions": None}, "true or false"),
        ({"method": "visionzip", "as_published": "yes"}, "true or false"),
        ("sparsevlm", "settings or a dict"),
    ],
)
def test_nonsense_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        read_settings(given)


def test_a_layer_must_exist():
    with pytest.raises(ValueError, match="layer 32, but this model's layers are 0 to 31"):
        SparseVLM(pruning_loc=[2, 32]).check(32)


@pytest.mark.parametrize(
    "settings",
    [
        *(kind() for kind in METHODS.values()),
        SparseVLM(keep=np.float32(0.25), pruning_loc=[np.int64(1), 4], heads=[[np.int64(2)], [0, 1]]),
        *(SparseVLM(retained_tokens=tokens, use_preset=use) for tokens in (96, 128) for use in (True, False)),
        *(METHODS["visionzip"](as_published=flag) for flag in (True, False)),
    ],
)
def test_settings_survive_json(settings):
    assert read_settings(json.loads(json.dumps(settings.to_dict()))) == settings


def test_defaults():
    assert read_settings(None) == read_settings({}) == SparseVLM(retained_tokens=192)


def test_neutral_settings_do_not_prune():
    assert not any(settings.prunes for settings in (NoPruning(), SparseVLM(keep=1), SparseVLM(retained_tokens=576)))
