"""The part that runs inside vLLM's workers, mixed into their class."""

import logging
import os
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed
from vllm.distributed import get_pp_group
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed

from tokenline.errors import first_line

HEARTBEAT_SECONDS = 1.0
SILENT_NODE_SECONDS = 60.0
logger = logging.getLogger("tokenline")


class WorkerExtension:
    """The methods that the runner calls on every worker, by `collective_rpc`."""

    model_runner: Any

    def join_nodes(self, seed: int) -> int:
        """Make the workers of several machines sample alike, and end together. Returns the pid.

        Those that share a layer each draw the next token, so they need the head's seed. And vLLM
        watches only the workers of its own machine: the rest would wait for a lost one for ever.
        """
        set_random_seed(seed)
        timeout = timedelta(seconds=SILENT_NODE_SECONDS)
        group = torch.distributed.new_group(backend="gloo", timeout=timeout)
        threading.Thread(target=_beat, args=[group], name="heartbeat", daemon=True).start()
        return os.getpid()

    def prepare_stage(self) -> None:
        """Keep the first request from killing a later pipeline stage on a CPU.

        vLLM's older model runner makes a stage's input buffer in the warm-up, which is skipped
        there unless the model is compiled.
        """
        runner = self.model_runner
        if not current_platform.is_cpu() or get_pp_group().is_first_rank:
            return
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.model_config.dtype, runner.device
            )

    def sees_folder(self, folder: str) -> bool:
        return Path(folder).is_dir()

    def protect_seeds(self) -> None:
        """Keep a seeded request from killing an engine on a CPU.

        vLLM's older model runner samples after each chunk of a prompt, throws that token away and
        rewinds the request's generator, which raises on a CPU. So it gets no generator until then.
        """
        runner = self.model_runner
        if not current_platform.is_cpu() or not hasattr(runner, "discard_request_mask"):
            return
        sample_tokens = runner.sample_tokens

        def sample_with_seeds_held_back(*args: Any, **kwargs: Any) -> Any:
            generators, is_discarded = runner.input_batch.generators, runner.discard_request_mask.np
            held = {row: generators.pop(row) for row in list(generators) if is_discarded[row]}
            try:
                return sample_tokens(*args, **kwargs)
            finally:
                generators.update(held)

        runner.sample_tokens = sample_with_seeds_held_back

    def layers_with_lora(self, layers: list[str]) -> list[str]:
        """Those of `layers`, by transformers' names, to which this worker applies LoRA.

        vLLM loads tensors for any other layer without complaint, and leaves them unused.
        """
        manager = self.model_runner.lora_manager._adapter_manager
        wrapped = set(manager.modules).union(*manager.packed_modules.values())
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        renames = mapper and mapper.get_rename_mapper()

        def is_wrapped(layer: str) -> bool:
            try:
                return parse_fine_tuned_lora_name(tensor_name(layer, "A"), renames)[0] in wrapped
            except ValueError:  # vLLM's model drops this layer
                return False

        return list(filter(is_wrapped, layers))


def _beat(group: Any) -> None:
    try:
        while True:
            torch.distributed.all_reduce(torch.zeros(1, device="cpu"), group=group)
            time.sleep(HEARTBEAT_SECONDS)
    except RuntimeError as error:
        logger.error("A node of the model is lost: %s", first_line(error))
        os._exit(1)  # the main thread may be waiting for that node


def tensor_name(layer: str, factor: str) -> str:
    return f"base_model.model.{layer}.lora_{factor}.weight"
