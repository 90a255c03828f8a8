"""Sharing work among the machines of a Ray cluster. Ray Data places the workers, feeds them and replaces lost ones."""

import json
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic

from PIL import Image

from leanvlm.utils.checks import InputError

from .processes import Item, Result

RETRIES = 8  # of a share whose worker has died. Then the job ends, since its input may be what kills them
MOST_BLOCKS = 20_000  # beyond that, each has several items


def keep_usage_private() -> None:
    """Ray reports its usage unless told otherwise. A user who has chosen, by the variable or by `ray`, is followed."""
    stored = Path(os.environ.get("RAY_USAGE_STATS_CONFIG_PATH") or Path.home() / ".ray" / "config.json")
    with suppress(OSError, ValueError):
        if "usage_stats" in json.loads(stored.read_bytes()):
            return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


@dataclass(frozen=True)
class Cluster:
    """`resources` are what one worker takes."""

    size: int
    resources: Mapping[str, float]

    def stream(
        self, items: Sequence[Item], start: Callable[[], Callable[[Item], Iterable[Result]]]
    ) -> Iterator[Result]:
        """Each worker calls `start` once, and the result for each of its items. A worker's error is raised here."""
        import ray

        if not items:
            return
        shares = ray.data.from_items(
            [{"item": pickle.dumps(one)} for one in items], override_num_blocks=min(len(items), MOST_BLOCKS)
        )
        answered = shares.map(
            Worker,
            fn_constructor_args=(start, str(Path.cwd()), Image.MAX_IMAGE_PIXELS),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=self.size, max_size=self.size),
            max_task_retries=RETRIES,
            **self.resources,
        )
        try:
            for block in answered.iter_batches(batch_size=None, prefetch_batches=0):
                for results in map(pickle.loads, block["results"]):
                    if isinstance(results, Exception):
                        raise results
                    yield from results
        except ray.exceptions.RayError as error:
            raise ConnectionError(f"Ray has given up. Run the command again: finished work is kept. {error}") from error


class Worker(Generic[Item, Result]):
    """It works in the driver's folder, so that relative paths name the same files."""

    def __init__(
        self, start: Callable[[], Callable[[Item], Iterable[Result]]], folder: str, pixels: int | None
    ) -> None:
        self.start, Image.MAX_IMAGE_PIXELS = start, pixels
        with suppress(OSError):
            os.chdir(folder)

    @cached_property
    def work(self) -> Callable[[Item], Iterable[Result]]:
        return self.start()

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        try:
            return {"results": pickle.dumps([*self.work(pickle.loads(row["item"]))])}
        except (InputError, OSError, ImportError) as error:  # they are the user's to read, without Ray's traceback
            return {"results": pickle.dumps(error)}


@contextmanager
def ray_cluster(address: str | None, device: str, launched: int) -> Iterator[Cluster | None]:
    """None without an `address`. A worker takes one GPU, or else the cores of the smallest machine.

    Args:
        launched: How many processes a launcher has started.
    """
    if address is None:
        yield None
        return
    if launched > 1:
        raise InputError("--ray and a launcher both share out the work. Leave out one of them.")
    if not (find_spec("ray") and find_spec("pyarrow")):
        raise InputError('--ray needs the extra [ray]. Run: pip install "ray[data]"')
    keep_usage_private()
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise ConnectionError(f"No Ray cluster answers at {address}. Start one with `ray start`. {error}") from error
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield cluster_of([node["Resources"] for node in ray.nodes() if node["Alive"]], device)
    finally:
        ray.shutdown()


def cluster_of(nodes: Sequence[Mapping[str, Any]], device: str) -> Cluster:
    if device != "cpu" and (gpus := sum(int(node.get("GPU", 0)) for node in nodes)):
        return Cluster(gpus, {"num_gpus": 1})
    if not (cores := [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]):
        raise InputError("No node of this Ray cluster offers a core. Start a worker node.")
    return Cluster(sum(count // min(cores) for count in cores), {"num_cpus": min(cores)})
