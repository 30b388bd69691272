"""Connect to the Dask cluster that a job's `[cluster]` table names, or start one."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.jobs.job_file import Cluster, Tls

log = logging.getLogger(__name__)

# A worker that is retired during a heartbeat logs a traceback, although nothing is wrong.
_HEARTBEAT_FILTER_SCRIPT = """
import logging
logging.getLogger("distributed.worker").addFilter(
    lambda record: "scheduler during heartbeat" not in str(record.msg)
)
"""

# By default, a LocalCluster serves its dashboard on every interface. Its scheduler always opens an
# HTTP port, so that port needs a loopback address even with the dashboard off.
_LOCAL_CLUSTER_DEFAULTS = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "preload": _HEARTBEAT_FILTER_SCRIPT,
}


@contextmanager
def open_cluster(settings: Cluster, dry_run: bool = False) -> Iterator[Callable[[], Executor]]:
    """Yield a function that returns the executor for `settings`, and close the cluster afterwards.

    The first call connects to the cluster or starts it, so a job that is up to date does neither.
    A dry run starts no cluster, and uses local threads instead.
    """
    cluster_class = _import_cluster_class(settings.class_name) if settings.class_name else None
    with ExitStack() as cleanup:

        @cache
        def get_executor() -> Executor:
            if settings.scheduler:
                client = cleanup.enter_context(connect_scheduler(settings.scheduler, settings.tls))
                return Executor(client, timeout=settings.timeout)
            if cluster_class and not dry_run:
                client = _start_cluster(cluster_class, settings, cleanup)
                return Executor(client, timeout=settings.timeout)
            return Executor(workers=settings.workers, timeout=settings.timeout)

        yield get_executor


def connect_scheduler(address: str, tls: Tls | None = None) -> Any:
    """Return a client of the scheduler at `address`. Without `tls`, Dask's settings apply."""
    from distributed import Client, Security

    log.info("Connecting to %s.", address)
    try:
        security = tls and Security(
            require_encryption=True,
            tls_ca_file=tls.ca_file,
            tls_client_cert=tls.cert,
            tls_client_key=tls.key,
        )
        return Client(address, security=security, set_as_default=False)
    except (ValueError, TypeError, FileNotFoundError) as error:
        raise InputError(
            f"The scheduler {address} cannot be used: {error}. Give an address "
            "such as tcp://host:8786, or tls://host:8786 with its certificates."
        ) from None


def _start_cluster(cluster_class: type, settings: Cluster, cleanup: ExitStack) -> Any:
    """Start a cluster and return its client. `cleanup` closes both."""
    from distributed import Client, LocalCluster

    log.info("Starting a %s.", settings.class_name)
    defaults = _LOCAL_CLUSTER_DEFAULTS if issubclass(cluster_class, LocalCluster) else {}
    try:
        cluster = cleanup.enter_context(cluster_class(**defaults | settings.arguments))
    except (TypeError, ValueError) as error:
        raise InputError(f"{settings.class_name} rejected cluster.arguments: {error}") from None
    if settings.scale:
        cluster.scale(settings.scale)
    return cleanup.enter_context(Client(cluster, set_as_default=False))


def _import_cluster_class(name: str) -> Any:
    try:
        cluster_class = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The cluster class {name!r} cannot be imported ({error}). Install its package, and "
            "give the full name, such as dask_jobqueue.SLURMCluster."
        ) from None
    if not (isinstance(cluster_class, type) and hasattr(cluster_class, "scale")):
        raise InputError(f"{name!r} is not a Dask cluster class, such as distributed.LocalCluster.")
    return cluster_class
