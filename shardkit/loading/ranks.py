"""Find out which rank this process is, from a live process group or from a launcher's variables.

Nothing here imports or starts a framework, or calls a collective.
"""

import json
import os
import re
import sys
from contextlib import suppress
from typing import NamedTuple

from shardkit.errors import UsageError
from shardkit.runtime import machine

VARIABLES = "RANK and WORLD_SIZE"
_PROCESS_COUNTS = "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"
# These launchers may tie each process to cores of its own.
_LOCAL_COUNTS = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the ids from here on are of a batch script or an interactive shell


class Placement(NamedTuple):
    rank: int
    world_size: int
    origin: str = ""  # what it was inferred from


def _number(variable: str) -> int | None:
    """Return the number that a variable starts with. Slurm writes "4(x2)" for four tasks on each of two machines."""
    found = re.match(r"[0-9]{1,10}", os.environ.get(variable, ""))
    return int(found[0]) if found else None


def _torch_group() -> Placement | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Placement(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")
    return None


def _jax_group() -> Placement | None:
    # These two modules are private, but `jax.process_index` would start JAX's back end and wait for all processes.
    distributed, backends = sys.modules.get("jax._src.distributed"), sys.modules.get("jax._src.xla_bridge")
    if distributed and distributed.global_state.client is not None:
        return Placement(distributed.global_state.process_id, distributed.global_state.num_processes, "JAX")
    if backends and backends.backends_are_initialized() and backends.process_count() > 1:  # as on a TPU pod
        return Placement(backends.process_index(), backends.process_count(), "JAX")
    return None


def live_group() -> Placement | None:
    return _torch_group() or _jax_group()


def from_variables() -> Placement | None:
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if rank is None or world_size is None or not os.environ["RANK"].isdigit():
        return None
    if rank >= world_size:
        raise UsageError(f"RANK must be below WORLD_SIZE; they are {rank} and {world_size}")
    return Placement(rank, world_size, VARIABLES)


def _tensorflow_workers() -> int:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        config = json.loads(os.environ["TF_CONFIG"])
        if config.get("task", {}).get("type") != "evaluator":
            return sum(len(config["cluster"].get(job, ())) for job in ("chief", "master", "worker"))
    return 1


def sign_of_other_processes() -> str | None:
    """Say which variable shows that a launcher has started several processes, if any does."""
    counts = {name: _number(name) or 1 for name in _PROCESS_COUNTS} | {"TF_CONFIG": _tensorflow_workers()}
    # A batch script has SLURM_NTASKS too, for the tasks that it only reserves.
    step = _number("SLURM_STEP_ID")
    is_step = (step is not None and step < _SLURM_SPECIAL_STEPS) or _number("SLURM_PROCID")
    if is_step and "SLURM_STEP_NUM_TASKS" not in os.environ:
        counts["SLURM_NTASKS"] = _number("SLURM_NTASKS") or 1
    return next((f"{name} shows {count} processes" for name, count in counts.items() if count > 1), None)


def _ranks_here() -> int:
    """Estimate the ranks on this machine, where no launcher tells: all of them, but no more than it has GPUs."""
    group, torch = live_group(), sys.modules.get("torch")
    world_size = group.world_size if group else _number("WORLD_SIZE") or 1
    gpus: int = torch.cuda.device_count() if torch and torch.cuda.is_initialized() else 0
    return min(world_size, gpus or world_size)


def own_cores() -> int:
    """Return this process's part of the cores that the ranks on a machine share."""
    usable = machine.usable_cores()
    if ranks := _number("LOCAL_WORLD_SIZE"):
        return max(1, usable // ranks)
    if (ranks := next(filter(None, map(_number, _LOCAL_COUNTS)), 1)) > 1:
        return max(1, min(usable, (_number("SLURM_CPUS_ON_NODE") or machine.all_cores()) // ranks))
    return max(1, usable // _ranks_here())
