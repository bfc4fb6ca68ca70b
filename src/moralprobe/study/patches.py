"""The engine's only monkey patch, and its only use of a private Ray API."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from moralprobe.errors import InputError


@contextmanager
def disable_cloud_lookup() -> Iterator[None]:
    """Prevent a local Ray instance from starting its API server.

    With the dashboard disabled, that server only queries the cloud providers' metadata endpoints, and Ray has
    no option to disable this.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        except (ImportError, AttributeError):
            raise InputError(
                "Cannot disable the cloud metadata lookup of this Ray version. "
                "Start Ray yourself, and pass --ray auto."
            ) from None
        yield
