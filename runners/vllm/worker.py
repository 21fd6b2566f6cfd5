"""The part that runs inside vLLM's workers, mixed into their class."""

from typing import Any

from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.platforms import current_platform


class WorkerExtension:
    model_runner: Any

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


def tensor_name(layer: str, factor: str) -> str:
    return f"base_model.model.{layer}.lora_{factor}.weight"
