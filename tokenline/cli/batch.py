"""`tokenline batch`: run a file of requests, in this process or on a server."""

import asyncio
import os
import signal
from collections.abc import Awaitable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenline.batch import BatchError
from tokenline.cli.common import ApiKey, checked_endpoint, fail, print_notice
from tokenline.cli.flags import Adapters, add_setting_flags, given_settings
from tokenline.errors import StartupError
from tokenline.settings import read_settings, warn_of_unknown_variables

REMOTE_CONCURRENCY = 64
INTERRUPTED = 130  # the shell's exit code for Ctrl-C
# These guard a server's socket, and a batch opens none.
_SERVER_ONLY = ("admin_key", "keys_file", "allowed_origins")


def batch(
    input_path: Annotated[
        Path, Argument(metavar="INPUT", help="A JSONL file in OpenAI's batch format.")
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", help="The JSONL file of results. One that exists is resumed."),
    ],
    endpoint: Annotated[
        str | None,
        Option(help="A server's URL. With neither this nor --model, TOKENLINE_ENDPOINT is used."),
    ] = None,
    api_key: ApiKey = None,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=10_000,
            help="Requests at once.",
            show_default=f"--max-num-seqs, or {REMOTE_CONCURRENCY} on a server",
        ),
    ] = None,
    timeout: Annotated[
        float, Option(min=0.001, max=1e6, help="Seconds to wait for one reply of a server.")
    ] = 3600,
    retry_seconds: Annotated[
        float, Option(min=0, help="How long to wait for a server that went down to come back.")
    ] = 120,
    adapter: Adapters = None,
    **flags: Any,
) -> None:
    """Run a file of requests. With no endpoint, the model is loaded in this process."""
    settings = given_settings(flags, adapter)
    if endpoint is None and "model" not in settings:
        endpoint = os.environ.get("TOKENLINE_ENDPOINT") or None
    if endpoint is not None and settings:
        flag = "--" + next(iter(settings)).replace("_", "-")
        raise typer.BadParameter(f"{flag} is for a model in this process, not for an endpoint")

    from tokenline.batch.job import BatchJob, OpenService

    open_service: OpenService
    try:
        if endpoint is None:
            from tokenline.batch.local import load_model

            warn_of_unknown_variables()
            chosen = read_settings(**settings)
            open_service = partial(load_model, chosen)
            concurrency = concurrency or chosen.max_num_seqs
        else:
            from tokenline.batch.remote import connect

            open_service = partial(connect, checked_endpoint(endpoint), api_key, timeout)
            concurrency = concurrency or REMOTE_CONCURRENCY
        job = BatchJob(input_path, output)
    except (BatchError, StartupError) as error:
        fail(str(error))

    with closing(job):
        try:
            print_notice(
                asyncio.run(_until_sigterm(job.run(open_service, concurrency, retry_seconds)))
            )
        except StartupError as error:
            fail(str(error))
        except BatchError as error:
            fail(f"{error} ({job.counts}; run it again to resume)")
        except (KeyboardInterrupt, asyncio.CancelledError):
            print_notice(f"interrupted ({job.counts}; run it again to resume)")
            raise typer.Exit(INTERRUPTED) from None


async def _until_sigterm(work: Awaitable[str]) -> str:
    """SIGTERM cancels the work as Ctrl-C does, so that a runner's processes are stopped too."""
    task = asyncio.ensure_future(work)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task


add_setting_flags(batch, without=_SERVER_ONLY)
