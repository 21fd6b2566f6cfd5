"""One embedding or rerank model: the steps before its runner, and after it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np

from tokenline import layout
from tokenline.catalog import Catalog, ServedModel
from tokenline.errors import BadRequestError, StartupError, TokenlineError, first_line, shown
from tokenline.pooling_contract import PoolingInfo, PoolingJob, PoolingRunner, Task, Vector
from tokenline.pooling_request import PoolingRequest
from tokenline.settings import Settings
from tokenline.text.failure import failing_as, tokenizer_error
from tokenline.text.pooling.codec import PoolingCodec

_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),  # which cannot overflow
    "Tanh": np.tanh,
}


class PoolingModel:
    """Makes a request's jobs for the runner, and its outputs from the runner's vectors."""

    def __init__(
        self, runner: PoolingRunner, info: PoolingInfo, codec: PoolingCodec, settings: Settings
    ) -> None:
        self.runner = runner
        self.info = info
        self.codec = codec
        self._settings = settings

    def make_jobs(
        self, request: PoolingRequest, *, adapter: str | None, share_id: str
    ) -> list[PoolingJob]:
        """Blocks while it tokenizes. Raises what is wrong with the first bad input."""
        if (request.dimensions or 0) > self.info.dimensions:
            raise BadRequestError(
                f"dimensions is {request.dimensions}, but this model has {self.info.dimensions}",
                param="dimensions",
            )
        jobs = []
        num_tokens = 0
        with failing_as(tokenizer_error):
            for index, job in enumerate(self.codec.encode(request)):
                self._check_ids(request, index, job.token_ids)
                num_tokens += len(job.token_ids)
                what = f"the number of tokens in the first {index + 1} inputs"
                self._settings.check("max_input_tokens", num_tokens, what, request.inputs_param)
                weight = request.caller.weight
                jobs.append(replace(job, adapter=adapter, caller=share_id, weight=weight))
        return jobs

    def finish(self, request: PoolingRequest, vectors: Sequence[Vector]) -> Vector:
        """Scores, or embeddings of the size that was asked for: [num_inputs, dimensions]."""
        outputs = np.stack(vectors)
        if not np.isfinite(outputs).all():
            raise TokenlineError("the model's output is not finite; try TOKENLINE_DTYPE=float32")
        if request.task == "rerank":
            return _ACTIVATIONS[self.codec.conventions.activation](outputs)
        dimensions = request.dimensions or self.codec.conventions.dimensions
        if dimensions is None or dimensions >= self.info.dimensions:
            return outputs
        outputs = outputs[:, :dimensions].copy()
        if self.info.is_normalized:
            outputs /= np.maximum(np.linalg.norm(outputs, axis=1, keepdims=True), 1e-12)
        return outputs

    def _check_ids(self, request: PoolingRequest, index: int, ids: Sequence[int]) -> None:
        param = f"{request.inputs_param}[{index}]"
        if not ids:
            raise BadRequestError(f"{param} is empty", param=param)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.info.vocab_size:
                raise BadRequestError(
                    f"{param} holds the token id {shown(token)}, but this model's ids run from 0 "
                    f"to {self.info.vocab_size - 1}. LangChain sends ids of OpenAI's tokenizer, "
                    "unless it is given check_embedding_ctx_length=False",
                    param=param,
                )


async def load_pooling_models(
    catalog: Catalog, settings: Settings, started: AsyncExitStack, is_generating: Callable[[], bool]
) -> dict[Task, PoolingModel]:
    """Start the embedding and rerank models, or raise `StartupError`. `started` will stop them."""
    models = {}
    for task, served in catalog.models.items():
        if task == "generate":
            continue
        config = settings.pooling_config(served.folder, task)
        runner = layout.make_pooling_runner(config, is_generating)
        try:
            info = await runner.start()
            started.push_async_callback(runner.stop)
            codec = await asyncio.to_thread(_load_codec, task, served, info, settings)
        except Exception as error:
            message = f"{served.settings.variable} cannot be served: {first_line(error)}"
            raise StartupError(message) from error
        models[task] = PoolingModel(runner, info, codec, settings)
    return models


def _load_codec(
    task: Task, served: ServedModel, info: PoolingInfo, settings: Settings
) -> PoolingCodec:
    context_length = info.context_length
    if served.settings.source == "model" and settings.max_model_len:
        context_length = min(context_length, settings.max_model_len)
    codec = PoolingCodec(
        served.folder, task, context_length, trust_remote_code=settings.trust_remote_code
    )
    if task == "rerank" and info.dimensions != 1:
        raise ValueError(f"it has {info.dimensions} labels, and a reranker gives one score")
    if task == "rerank" and (activation := codec.conventions.activation) not in _ACTIVATIONS:
        raise ValueError(f"its activation, {shown(activation)}, is not {' or '.join(_ACTIVATIONS)}")
    return codec
