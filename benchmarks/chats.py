"""Chats with real text, on which speculation is measured. Random words would make a model loop."""

import difflib
import random
from dataclasses import dataclass

from benchmarks.servers import Server
from benchmarks.setups import BASE_NAME
from benchmarks.workloads import Sample, Workload, figures
from tokenline.loadgen import LoadGenerator, request_body

# Each asks for more than a round's tokens, and gives the model nothing to copy.
PROSE = (
    "Explain in three paragraphs why the sea has tides.",
    "Write a story of about 300 words about a baker who misses the last ferry.",
)
CODE = (
    "Write a Python class for a least-recently-used cache, with get and put methods.",
    "Write a JavaScript function that parses CSV text with quoted fields into arrays.",
)
SENTENCES = [
    "The ferry leaves the north pier at seven and reaches the island a little before nine.",
    "Visitors who bring bicycles should buy a second ticket at the window by the gate.",
    "A gravel path climbs from the harbour to the lighthouse, which was built in 1874.",
    "The keeper's cottage now holds a small museum with maps, lamps and old photographs.",
    "Seals rest on the western rocks at low tide, and dogs must be kept on a lead there.",
    "The only bakery opens on weekdays and usually sells its last loaf by noon.",
    "Fresh water is scarce in summer, so campers are asked to carry their own.",
    "In winter the crossing is often cancelled when the wind turns to the east.",
    "About ninety people live here all year, and most of them fish or keep sheep.",
    "The school has one teacher, eleven pupils and a garden full of potatoes.",
    "Every August the village holds a rowing race around the outer buoy.",
    "The last boat back to the mainland sails at half past five and waits for nobody.",
]


class RepeatText(Workload):
    """A chat that asks for a text to be repeated. The text's sentences come in a fresh order."""

    def __str__(self) -> str:
        return f"{self.clients} × (a text to repeat, {self.output_tokens} out)"

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        text = " ".join(rng.sample(SENTENCES, len(SENTENCES)))
        prompt = f"Repeat this text word for word.\n\n{text}"
        body = request_body(BASE_NAME, prompt, self.output_tokens, chat=True)
        traces = await LoadGenerator(server.url).run([body] * self.clients, self.clients)
        reply = traces[0].text.split()
        runs = difflib.SequenceMatcher(None, text.split(), reply, False).get_matching_blocks()
        copied = sum(run.size for run in runs if run.size >= 3) / max(len(reply), 1)
        return figures(traces) | {"copied_share": copied}


@dataclass(frozen=True, kw_only=True)
class FixedTasks(Workload):
    """Chats that ask for new text. Every round has the same tasks, one after another."""

    tasks: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.clients} × (a task, {self.output_tokens} out), {len(self.tasks)} in a row"

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        size = self.output_tokens
        bodies = [request_body(BASE_NAME, task, size, chat=True) for task in self.tasks]
        return figures(await LoadGenerator(server.url).run(bodies, self.clients))
