"""The ids of responses and items. An item's id holds its response's, so it can be found by it."""

import secrets

_NUM_DIGITS = 32
_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "additional_tools": "at",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_NUM_DIGITS // 2)}"


def item_id(response_id: str, item_type: str, index: int) -> str:
    """Make the id of an item.

    `index` counts the items before it, both of the input and of the output.
    """
    return f"{_PREFIXES[item_type]}_{response_id.removeprefix('resp_')}{index:04x}"


def response_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2][:_NUM_DIGITS]}"
