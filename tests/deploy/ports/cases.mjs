// Steps the cases that test_web.py wrote into the current folder, each as the second tensor of a list.
import { readFileSync, writeFileSync } from "node:fs";

const { create } = await import(`${process.cwd()}/cases.mjs`);
const bytes = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

for (const [n, { rule, shape, options, steps }] of JSON.parse(readFileSync("cases.json", "utf8")).entries()) {
  const opt = await create(rule, [[0, shape[1]], shape], options);
  const [weight, grad, grads] = [bytes(opt.params[1]), bytes(opt.grads[1]), readFileSync(`${n}.grads`)];
  weight.set(readFileSync(`${n}.weight`));
  for (let i = 0; i < steps; i++) {
    grad.set(grads.subarray(i * grad.length, (i + 1) * grad.length));
    if (!opt.step()) throw new Error("a step was skipped");
  }
  writeFileSync(`${n}.weight`, weight);
  writeFileSync(`${n}.safetensors`, opt.save());
}
