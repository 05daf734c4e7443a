// Calls the installed mod as Letta Code does: a line of arguments in, the milliseconds that it took out.
import { createInterface } from "node:readline";

const { default: activate } = await import(`${process.env.HOME}/.letta/mods/memfs_search.mjs`);
let tool;
activate({ capabilities: { tools: true }, tools: { register: (given) => void (tool = given) } });
for await (const line of createInterface({ input: process.stdin })) {
  const started = performance.now();
  const answer = await tool.run({ args: JSON.parse(line), memfs: { memoryDir: process.env.MEMORY_DIR } });
  if (answer.status) throw new Error(answer.content);
  console.log(performance.now() - started);
}
