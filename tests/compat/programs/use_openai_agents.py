"""An agent with tools and a typed answer, run whole and streamed. Prints what happened."""

import asyncio
import json
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled
from pydantic import BaseModel

cities = []


class Weather(BaseModel):
    city: str
    celsius: int


@function_tool
def get_weather(city: str) -> str:
    """Gives the temperature in a city right now."""
    cities.append(city)
    return f"It is 23 degrees Celsius in {city}."


@function_tool
def get_air_quality(city: str, pollutant: Literal["pm10", "ozone", "pollen"]) -> str:
    """Gives the level of one pollutant in a city's air, in micrograms per cubic metre."""
    return "12"


@function_tool
def get_tides(harbour: str, days_ahead: int) -> str:
    """Gives the times of high and low water in a harbour, up to seven days ahead."""
    return "High water is at noon."


@function_tool
def get_sunset(city: str, date: str) -> str:
    """Gives the local time at which the sun sets in a city, on a date such as 2030-06-21."""
    return "18:40"


async def main(model, settings="{}"):
    set_tracing_disabled(True)  # or it sends its traces to OpenAI
    agent = Agent(
        name="Forecaster",
        instructions="Look up the weather with the tool, then answer.",
        model=model,
        model_settings=ModelSettings(**json.loads(settings)),
        tools=[get_weather, get_air_quality, get_tides, get_sunset],
        output_type=Weather,
    )
    whole = await Runner.run(agent, "How warm is it in Taipei?")
    streamed = Runner.run_streamed(agent, "How warm is it in Oslo?")
    async for _ in streamed.stream_events():
        pass
    usages = [[reply.usage for reply in run.raw_responses] for run in (whole, streamed)]
    report = {
        "cities": cities,
        "answers": [run.final_output.model_dump() for run in (whole, streamed)],
        "input_tokens": [[usage.input_tokens for usage in run] for run in usages],
        "cached_tokens": [[u.input_tokens_details.cached_tokens for u in run] for run in usages],
    }
    print(json.dumps(report))


asyncio.run(main(*sys.argv[1:]))
