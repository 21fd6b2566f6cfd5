"""A node other than the first, of a model that spans machines: vLLM's workers, and no routes.

Its workers must have the head's engine arguments, so it makes them from the same settings.
"""

import logging
import signal
import sys
from typing import NoReturn

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError

from .arguments import engine_config, make_plan, startup_error
from .sizing import warn_of_shortfall

logger = logging.getLogger("tokenline")


def follow(config: RunnerConfig) -> NoReturn:
    """Join the head's engine, and each that it starts later, until a signal ends the process."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # vLLM stops its workers at exit
    try:
        plan = make_plan(config)
        while True:
            engine = engine_config(plan)
            if engine.parallel_config.data_parallel_size > 1:
                raise StartupError(
                    "TOKENLINE_VLLM_ARGS: node_rank does not go with data_parallel_size; "
                    "run replicas instead"
                )
            warn_of_shortfall(config, engine, plan.linear_shapes.values())
            logger.warning("Waiting for the head at %s.", engine.parallel_config.master_addr)
            MultiprocExecutor(engine, monitor_workers=False).start_worker_monitor(inline=True)
    except StartupError:
        raise
    except Exception as error:
        raise startup_error(error) from error
