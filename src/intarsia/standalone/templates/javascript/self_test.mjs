// Compares the library with PyTorch's stored answers. `node self_test.mjs` exits with 0 only if they agree.
import { Model } from "./model.mjs";

export let verdict;
try {
  const model = await Model.open();
  verdict = `passed: error ${(await model.selfTest()).toExponential(1)}`;
} catch (error) {
  verdict = `FAILED: ${error.message}`;
  if (globalThis.process) process.exitCode = 1;
}
console.log(verdict);
