// One contender of standalone_wasm.py. It answers the inputs, and then takes a turn for each line that it reads.
import fs from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

// V8 needs some calls to find the hot functions, and to compile them again.
const WARM_UP_CALLS = 20;
const [folder, file, answersPath, turnSeconds] = process.argv.slice(2);
const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));

async function ours() {
  const { Model } = await import(pathToFileURL(`${folder}/${file}/model.mjs`));
  const model = await Model.open();
  return (inputs) => () => model.run(inputs);
}

async function theirs() {
  const ort = createRequire(`${folder}/`)("onnxruntime-web");
  Object.assign(ort.env.wasm, { numThreads: 1, simd: true });
  const settings = { executionProviders: ["wasm"], graphOptimizationLevel: "all" };
  const session = await ort.InferenceSession.create(fs.readFileSync(`${folder}/${file}`), settings);
  return (inputs) => {
    const feeds = mapValues(inputs, ({ data, shape }) => new ort.Tensor("int64", data, shape));
    return () => session.run(feeds);
  };
}

const callOn = await (file.endsWith(".onnx") ? theirs() : ours());
const calls = JSON.parse(fs.readFileSync(`${folder}/inputs.json`)).map((inputs) =>
  callOn(mapValues(inputs, ({ data, shape }) => ({ data: BigInt64Array.from(data, BigInt), shape }))));

const answers = [];
for (const call of calls) answers.push(mapValues(await call(), ({ data, shape, dims }) => ({ data: Array.from(data), shape: shape ?? dims })));
fs.writeFileSync(answersPath, JSON.stringify(answers));
for (let count = 0; count < WARM_UP_CALLS; count++) await calls[0]();
console.log("ready");

for await (const _ of createInterface({ input: process.stdin })) {
  const times = [];
  await calls[0]();
  for (let spent = 0; spent < 1e3 * turnSeconds; spent += times.at(-1)) {
    const start = performance.now();
    await calls[0]();
    times.push(performance.now() - start);
  }
  console.log(times.sort((a, b) => a - b)[times.length >> 1]);
}
