// Goes on from the checkpoint that test_web.py wrote into the current folder, replaces it, and prints the weights.
import { readFileSync, writeFileSync } from "node:fs";

const { create } = await import(`${process.cwd()}/relay-wasm32.mjs`);
const [rule, shapes, options, weights, ...steps] = JSON.parse(readFileSync("job.json", "utf8"));
const put = (arrays, values) => Object.entries(values).forEach(([name, x]) => arrays[name].set(x));

const opt = await create(rule, shapes, options);
put(opt.params, weights);
opt.load(readFileSync("checkpoint"));
opt.train();
for (const grads of steps) {
  put(opt.grads, grads);
  opt.step();
}
opt.eval();
writeFileSync("checkpoint", opt.save());
console.log(JSON.stringify(opt.params, (_, x) => (x instanceof Float32Array ? [...x] : x)));
