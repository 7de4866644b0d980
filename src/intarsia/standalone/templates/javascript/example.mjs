// One call of the model, on inputs of their usual shapes. Run `node example.mjs`, or serve this folder and open it.
import { Model } from "./model.mjs";

const model = await Model.open();

// Your own data goes here. This gives ones to ids and masks, and zeros to the rest.
const inputs = {};
for (const { name, dtype, usualShape } of model.inputs) {
  const count = usualShape.reduce((product, size) => product * size, dtype === "complex64" ? 2 : 1);
  inputs[name] = { data: Array(count).fill(dtype === "int64" ? 1 : 0), shape: usualShape };
}

const outputs = model.run(inputs);
export const lines = Object.entries(outputs).map(([name, { data, shape }]) => `${name} [${shape.join(", ")}] ${data.slice(0, 4).join(" ")}`);
console.log(lines.join("\n"));
