"""vLLM's two routes for adapters, which its routers and trainers call."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import Field

from tokenline.api.adapters.routes import change_context, check_new_name
from tokenline.api.adapters.shapes import Source
from tokenline.api.adapters.tenants import check_may_name_source
from tokenline.api.body import Body
from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.errors import BadRequestError, PreconditionError, shown

router = APIRouter(prefix="/v1", tags=["adapters"], route_class=ParsedRoute)


class LoadBody(Body):
    """vLLM's request to load an adapter under a name."""

    is_strict = False
    accepted = ("is_3d_lora_weight",)  # the tensors' own shapes tell

    lora_name: str
    lora_path: Source
    load_inplace: bool = Field(False, description="Replace the adapter that has this name.")


class UnloadBody(Body):
    """vLLM's request to remove an adapter."""

    is_strict = False
    accepted = ("lora_int_id", "lora_path")

    lora_name: str


# Callers look for vLLM's words in the replies, so these keep them.
@router.post("/load_lora_adapter", response_class=PlainTextResponse)
async def load_lora_adapter(body: LoadBody, exchange: CurrentExchange) -> str:
    """Add a version from a source, and give it all traffic."""
    name = body.lora_name
    exchange.caller.check_change(name)
    check_may_name_source(exchange, "lora_path")
    check_new_name(exchange, name)
    context = change_context(exchange, if_none_match=None if body.load_inplace else "*")
    try:
        await exchange.engine.adapters.put(name, body.lora_path, context)
    except PreconditionError:
        message = f"adapter {shown(name)} has already been loaded: set load_inplace to replace it"
        raise BadRequestError(message, param="lora_name") from None
    except BadRequestError as error:
        error.param = "lora_name" if error.param == "name" else "lora_path"
        raise
    return f"Success: LoRA adapter '{name}' added successfully."


@router.post("/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_lora_adapter(body: UnloadBody, exchange: CurrentExchange) -> str:
    """Remove a name and its versions."""
    exchange.caller.check_change(body.lora_name)
    await exchange.engine.adapters.remove(body.lora_name, change_context(exchange))
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
