"""An agent with tools, run whole and streamed. Prints what happened."""

import asyncio
import json
import sys
from typing import Literal

from pydantic_ai import Agent

cities = []
agent = Agent(f"openai:{sys.argv[1]}", instructions="Look up the weather, then answer.")


@agent.tool_plain
def get_weather(city: str) -> str:
    """Gives the temperature in a city right now."""
    cities.append(city)
    return f"It is 23 degrees Celsius in {city}."


@agent.tool_plain
def get_air_quality(city: str, pollutant: Literal["pm10", "ozone", "pollen"]) -> str:
    """Gives the level of one pollutant in a city's air, in micrograms per cubic metre."""
    return "12"


@agent.tool_plain
def get_tides(harbour: str, days_ahead: int) -> str:
    """Gives the times of high and low water in a harbour, up to seven days ahead."""
    return "High water is at noon."


@agent.tool_plain
def get_sunset(city: str, date: str) -> str:
    """Gives the local time at which the sun sets in a city, on a date such as 2030-06-21."""
    return "18:40"


async def main():
    whole = await agent.run("How warm is it in Taipei?")
    async with agent.run_stream("How warm is it in Oslo?") as streamed:
        answers = [whole.output, await streamed.get_output()]
    print(json.dumps({"cities": cities, "answers": answers, "api": type(agent.model).__name__}))


asyncio.run(main())
