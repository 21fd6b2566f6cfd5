// A request as a command or a program. The key is read from the environment, never written out.

import { hasKey, ROOT } from "./api.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(request) {
  return [
    `curl -N ${shellWord(new URL("v1/stream", ROOT).href)}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $TOKENLINE_API_KEY"'] : []),
    `-d ${shellWord(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

export function asPython(request) {
  const [imports, key] = hasKey()
    ? ["import os\n\n", ', api_key=os.environ["TOKENLINE_API_KEY"]']
    : ["", ""];
  const fields = Object.entries(request).map(([name, value]) => `${name}=${literal(value)},`);
  return `${imports}from tokenline import Client, Delta

with Client(${literal(ROOT.href.slice(0, -1))}${key}) as client:
    for event in client.stream(
        ${fields.join("\n").replaceAll("\n", "\n        ")}
    ):
        if isinstance(event, Delta):
            print(event.text, end="", flush=True)
`;
}

// A request holds no true, false or null, and JSON's strings and numbers are valid Python.
function literal(value) {
  if (Array.isArray(value)) return `[\n${value.map((item) => `    ${literal(item)},\n`).join("")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([name, item]) => `${literal(name)}: ${literal(item)}`);
  return `{${pairs.join(", ")}}`;
}
