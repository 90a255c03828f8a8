import pytest

from leanvlm.engine.cache_size import prefill_cache_bytes
from tests.toy_families import TOYS
from tests.toys import generate

TOY = TOYS["llava"](depth=3)
STATIC = {"cache_implementation": "static"}


@pytest.mark.parametrize("pruning", [None, {"method": "none"}], ids=["pruned", "unpruned"])
@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
def test_the_bytes_after_prefill(pruning, options):
    model = TOY.lean({"pruning_loc": [1]})
    inputs = TOY.inputs(TOY.prompt(), TOY.prompt(seed=1))
    layers = model(**inputs, pruning=pruning).cache.layers
    expected = sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in layers)
    assert prefill_cache_bytes(generate(model, inputs, 3, pruning=pruning, **options).cache, 3) == expected
    assert prefill_cache_bytes(None, 3) == 0
