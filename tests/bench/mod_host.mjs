// Calls the installed mod as Letta Code does: a line of arguments, or of {message}, in; the milliseconds that it took out.
import { createInterface } from "node:readline";

const { default: activate } = await import(`${process.env.HOME}/.letta/mods/memfs_search.mjs`);
let tool, onTurn;
activate({
  capabilities: { tools: true },
  tools: { register: (given) => void (tool = given) },
  events: { on: (_, handler) => void (onTurn = handler) },
});
const ctx = { memfs: { memoryDir: process.env.MEMORY_DIR }, agent: { id: "bench" }, conversation: { getHistory: () => [] } };
for await (const line of createInterface({ input: process.stdin })) {
  const args = JSON.parse(line), started = performance.now();
  const turn = { input: [{ role: "user", content: args.message }] };
  const answer = await (args.message ? onTurn(turn, ctx) : tool.run({ ...ctx, args }));
  if (answer?.status) throw new Error(answer.content);
  console.log(performance.now() - started);
}
