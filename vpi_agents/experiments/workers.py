"""Executes benchmark runs in parallel, in local processes or on a Dask cluster."""

import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from joblib import Parallel, delayed

from ..extras import make_missing_extra_error
from .race import BenchmarkRun, run_benchmark

WORKER_CRASH_RESULT = {"error": "the worker process crashed, possibly in the env or from running out of memory"}

IndexedResults = Iterator[tuple[int, dict[str, Any]]]


def run_locally(runs: Mapping[int, BenchmarkRun], jobs: int) -> IndexedResults:
    """Execute `runs`, given by index, in `jobs` processes. Yield (index, result) in order of completion."""
    pending_runs = dict(runs)
    registry = _serialize_registry() if jobs != 1 else []
    calls = [delayed(_run_in_worker)(index, run, registry) for index, run in runs.items()]
    try:
        for index, result in Parallel(jobs, return_as="generator_unordered", batch_size=1)(calls):
            del pending_runs[index]
            yield index, result
    except BrokenExecutor:  # one crashed worker breaks the whole pool, so retry the pending runs one at a time
        for index, run in pending_runs.items():
            yield from run_locally({index: run}, jobs) if len(runs) > 1 else [(index, WORKER_CRASH_RESULT)]


def connect_to_cluster(address: str) -> Any:
    """Return a client of the Dask scheduler at `address`. The caller must close it."""
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise make_missing_extra_error("A cluster needs Dask", "dask") from error
    client = Client(address, timeout=20)
    if (thread_counts := set(client.nthreads().values())) != {1}:  # CPU time and SB3's seeds are per process
        client.close()
        raise ValueError(
            f"The workers of cluster={address!r} have the thread counts {sorted(thread_counts)}, but each run needs "
            "its own process: start at least one worker, and all with --nthreads 1."
        )
    return client


def run_on_cluster(runs: Mapping[int, BenchmarkRun], client: Any) -> IndexedResults:
    """Execute `runs`, given by index, through the Dask `client`. Yield (index, result) in order of completion."""
    from distributed import KilledWorker, as_completed

    registry = _serialize_registry()
    index_by_future = {
        client.submit(partial(_run_in_worker, index, run, registry), pure=False): index for index, run in runs.items()
    }
    for future in as_completed(index_by_future):
        try:
            yield future.result()
        except KilledWorker:
            yield index_by_future[future], WORKER_CRASH_RESULT


def _run_in_worker(index: int, run: BenchmarkRun, registry: list[bytes]) -> tuple[int, dict[str, Any]]:
    """Install the caller's Gymnasium registrations from `registry`, which a new worker lacks, and execute `run`."""
    for pickled_entry in registry:
        with suppress(Exception):  # a cluster's worker may lack a package that the caller has
            spec, main_module_objects = pickle.loads(pickled_entry)
            vars(sys.modules["__main__"]).update(main_module_objects)
            gym.registry[spec.id] = spec
    if registry:  # a task's module registers its ids again when the worker imports it
        warnings.filterwarnings("ignore", ".*Overriding environment")
    return index, run_benchmark(run)


def _serialize_registry() -> list[bytes]:
    """Pickle each registration separately, so that an unpicklable one fails only the runs that need it."""
    pickled_entries = []
    for spec in gym.registry.values():
        with suppress(Exception):
            pickled_entries.append(cloudpickle.dumps((spec, _collect_main_module_objects(spec))))
    return pickled_entries


def _collect_main_module_objects(spec: EnvSpec) -> dict[str, Any]:
    """Return the objects that `spec` names as "__main__:Name", which a worker cannot import."""
    entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    return {
        entry_point.removeprefix("__main__:"): load_env_creator(entry_point)
        for entry_point in entry_points
        if isinstance(entry_point, str) and entry_point.startswith("__main__:")
    }
