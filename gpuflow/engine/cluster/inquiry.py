"""Asks a scheduler and its workers which gpuflow they run, and the workers what they can do."""

import pkgutil
from typing import Any, NamedTuple

from distributed import Client
from distributed.comm import CommClosedError

from gpuflow_workers import __digest__, __version__
from gpuflow_workers.contract.errors import Error
from gpuflow_workers.devices.probe import Abilities, abilities

_CURE = f"install gpuflow {__version__} in its environment and restart it"
_DIGEST = "gpuflow_workers:__digest__"


class WorkerFacts(NamedTuple):
    address: str
    name: str
    nanny: str | None
    abilities: Abilities

    def __str__(self) -> str:
        return called(self.address, self.name)


class Unfit(Error):
    """A scheduler or a worker cannot run this version. `version` is its own, if it has one."""

    def __init__(self, message: str, version: str | None = None) -> None:
        super().__init__(message)
        self.version = version


def called(address: str, name: str) -> str:
    """A worker that was given no name has its address for one."""
    return f"worker {address}" + ("" if name == address else f" (named {name!r})")


async def worker_names(client: Client) -> dict[str, str]:
    """Each worker's name, by its address."""
    workers = (await client.scheduler.identity(n_workers=-1))["workers"]
    return {address: str(worker["name"]) for address, worker in workers.items()}


def require_on_scheduler(client: Client) -> None:
    """Plugins travel by their classes' names, so a scheduler's are of the version that it runs."""
    address = client.scheduler.address

    def ask(name: str) -> Any:
        try:
            return client.run_on_scheduler(pkgutil.resolve_name, name)
        except OSError as error:
            raise Error(f"no Dask scheduler answers at {address}: {error}") from error
        except Exception as error:
            return error

    _require_our_version(f"the scheduler at {address}", ask("gpuflow:__version__"))
    _require_our_source(f"the scheduler at {address}", ask(_DIGEST))


async def inquire(client: Client, address: str, name: str) -> Abilities:
    """Raises `Unfit`, or `CommClosedError` if the worker dies meanwhile."""

    async def ask(*call: Any) -> Any:
        answer = (await client.run(*call, workers=[address], on_error="return"))[address]
        if isinstance(answer, CommClosedError):
            raise answer
        return answer

    who = called(address, name)
    # Only the standard library and a string cross, since another version has other classes.
    version = await ask(pkgutil.resolve_name, "gpuflow_workers:__version__")
    if isinstance(version, OSError):
        raise Unfit(
            f"the scheduler cannot reach {who}: {version}; open its port, or restart it with a "
            "--host or an --interface that can be reached"
        )
    _require_our_version(who, version)
    _require_our_source(who, await ask(pkgutil.resolve_name, _DIGEST))
    if isinstance(found := await ask(abilities), Exception):
        raise Unfit(_cannot_load(who, found), version)
    return found


def _require_our_version(who: str, version: str | Exception) -> None:
    if isinstance(version, Exception):
        raise Unfit(_cannot_load(who, version))
    if version != __version__:
        raise Unfit(f"{who} runs gpuflow {version}, but this is {__version__}; {_CURE}", version)


def _require_our_source(who: str, digest: str | Exception) -> None:
    """Many commits have one version number, and the plans of one mean nothing to another."""
    if digest != __digest__:
        raise Unfit(
            f"{who} runs other source of gpuflow {__version__} than this process loaded; install "
            "one commit everywhere, and restart whichever process is older than its install",
            __version__,
        )


def _cannot_load(who: str, error: Exception) -> str:
    return f"{who} cannot load gpuflow ({type(error).__name__}: {error}); {_CURE}"
