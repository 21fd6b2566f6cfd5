// A request as a command or a program. The key is read from the environment, never written out.

import { hasKey, ROOT } from "./api.js";

// Linux refuses an argument over 128 KiB, as an image would be. A character may take three bytes.
const LONGEST_ARGUMENT = 40_000;
const PYTHON_CONSTANTS = new Map([[true, "True"], [false, "False"], [null, "None"]]);

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(request) {
  const body = JSON.stringify(request);
  const isLong = body.length > LONGEST_ARGUMENT;
  return [
    `curl -N ${shellWord(new URL("v1/stream", ROOT).href)}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $TOKENLINE_API_KEY"'] : []),
    isLong ? `-d @- <<'JSON'\n${body}\nJSON` : `-d ${shellWord(body)}`,
  ].join(" \\\n  ");
}

export function asPython(request) {
  const [imports, key] = hasKey()
    ? ["import os\n\n", ', api_key=os.environ["TOKENLINE_API_KEY"]']
    : ["", ""];
  const printCalls = `
            for call in event.tool_calls:
                print(call)`;
  const fields = Object.entries(request).map(([name, value]) => `${name}=${literal(value, true)},`);
  return `${imports}from tokenline import Client, Delta

with Client(${literal(ROOT.href.slice(0, -1))}${key}) as client:
    for event in client.stream(
        ${fields.join("\n").replaceAll("\n", "\n        ")}
    ):
        if isinstance(event, Delta):
            print(event.text, end="", flush=True)${request.tools ? printCalls : ""}
`;
}

/** JSON's strings and numbers are valid Python. Only an outermost list takes several lines. */
function literal(value, isOutermost = false) {
  if (PYTHON_CONSTANTS.has(value)) return PYTHON_CONSTANTS.get(value);
  if (Array.isArray(value)) {
    const items = value.map((item) => literal(item));
    if (!isOutermost) return `[${items.join(", ")}]`;
    return `[\n${items.map((item) => `    ${item},\n`).join("")}]`;
  }
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([name, item]) => `${literal(name)}: ${literal(item)}`);
  return `{${pairs.join(", ")}}`;
}
