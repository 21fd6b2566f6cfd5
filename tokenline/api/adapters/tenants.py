"""What a tenant may not push, as it could read another's weights or stall the service."""

from collections.abc import Mapping

from tokenline.api.exchange import Exchange
from tokenline.api.guards.body import TAR
from tokenline.errors import AdapterError, ForbiddenError

SAFE_WEIGHTS = "adapter_model.safetensors"


def check_may_name_source(exchange: Exchange, param: str) -> None:
    """Refuse a tenant who gives an adapter by its source.

    With a source, a tenant could read whatever the server can.
    """
    if exchange.caller.tenant is not None:
        message = f"a tenant's key cannot name a source: upload the adapter as {TAR}"
        raise ForbiddenError(message, param=param)


def check_may_upload(exchange: Exchange, files: Mapping[str, bytes]) -> None:
    """Refuse a tenant's upload that holds a pickle, or a template that it may not push.

    A pickle and a chat template are programs: nothing bounds their time or their memory.
    """
    caller = exchange.caller
    if caller.tenant is None:
        return
    if SAFE_WEIGHTS not in files:
        raise AdapterError(f"this key may only upload weights as {SAFE_WEIGHTS}")
    engine = exchange.engine
    if caller.may_push_templates or not engine.can_generate:  # no other model runs such a template
        return
    if engine.codec.has_other_template(files):
        raise ForbiddenError(
            "the adapter has a chat template that is not the model's, and this key may not push "
            "one (may_push_templates in TOKENLINE_KEYS_FILE)"
        )
