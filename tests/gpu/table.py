"""The workers' results as Markdown, and beside the targets."""

LOADS = ["1 client", "64 clients", "256 clients", "8 adapters"]
# What is measured, tokenline's load, what it is divided by, and the least that is wanted.
TARGETS = [
    ("one stream, of the memory's bandwidth", "bandwidth", None, 0.65),
    ("64 clients, of transformers", "64 clients", ("transformers", "64 clients"), 1.5),
    ("256 clients, of transformers", "256 clients", ("transformers", "256 clients"), 1.5),
    ("64 clients, of vLLM", "64 clients", ("vllm", "64 clients"), 0.95),
    ("256 clients, of vLLM", "256 clients", ("vllm", "256 clients"), 0.95),
    ("8 adapters, of the base model", "8 adapters", ("tokenline", "64 clients"), 0.8),
]


def render(machine, results, notes):
    tests = {each["test"]: each["error"] for each in results if "test" in each}
    failures = [f"- {name} FAILED: {error}" for name, error in tests.items() if error]
    lines = [machine, "", f"{len(tests) - len(failures)} of {len(tests)} tests passed.", ""]
    lines += [*failures, *(f"- {note}" for note in notes), ""]
    rates = {}
    for each in results:
        if "rate" in each:
            rates.setdefault(each["shape"], {})[each["server"], each["load"]] = each["rate"]

    lines += _head("output tokens a second", "server", *LOADS)
    for shape, own in rates.items():
        for server in dict.fromkeys(server for server, _ in own):
            cells = [f"{own[server, x]:,.0f}" if (server, x) in own else "" for x in LOADS]
            lines.append(_row(shape, server, *cells))

    lines += ["", *_head("shape", "tokenline", "measured", "target on an H100", "")]
    for shape, own in rates.items():
        for name, load, other, least in TARGETS:
            if load == "bandwidth" and shape == "Qwen3-0.6B":  # it is set for the large model
                continue
            cells = "", f"{least:.0%}", "not measured"
            if ("tokenline", load) in own and (other is None or other in own):
                share = own["tokenline", load] / own.get(other, 1)
                cells = f"{share:.0%}", f"{least:.0%}", "met" if share >= least else "missed"
            lines.append(_row(shape, name, *cells))
    return "\n".join(lines) + "\n"


def _head(*names):
    return [_row(*names), "|---" * len(names) + "|"]


def _row(*cells):
    return f"| {' | '.join(cells)} |"
