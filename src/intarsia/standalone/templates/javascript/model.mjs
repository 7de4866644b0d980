// A model that Intarsia exported, for Node and browsers. It has no dependencies.
//
//     import { Model } from "./model.mjs";
//     const model = await Model.open();
//     const outputs = model.run({ x: { data: new Float32Array(784), shape: [1, 784] } });
//
// A call computes on the thread that makes it. In a page, make long ones in a Worker.

// These mirror the library's header, with each struct's offsets in 32-bit memory.
const MAX_RANK = 8, MESSAGE_BYTES = 256, ALIGNMENT = 64;
const STATUSES = [
  "OK", "BAD_ARGUMENT", "BAD_SHAPE", "BAD_INDEX", "ZERO_DIVISOR", "BAD_WEIGHTS", "NO_MEMORY", "BAD_PROCESSOR", "WRONG_ANSWER",
  "BAD_VALUE",
];
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, int64: BigInt64Array, int32: Int32Array, int16: Int16Array,
  int8: Int8Array, uint8: Uint8Array, bool: Uint8Array, complex64: Float32Array,
};
const TYPES = ["", ...Object.keys(ARRAYS)];
const DESCRIPTION = { methods: 8, weightsBytes: 16, id: 24 };
const METHOD = { inputs: 12, size: 20 };
const PORT = { rank: 16, shape: 24, usualShape: 88, size: 152 };
const OPTIONS = { weights: 4, weightsBytes: 8, skipsChecksum: 28, size: 32 };
const MODEL = { message: 8, size: 360 };
const TENSOR = { data: 0, bytes: 4, type: 8, rank: 12, shape: 16, size: 80 };
const CALL = { inputs: 0, outputs: 4, inputCount: 8, outputCount: 12, method: 16, ignoresPadding: 20, memory: 24, memoryBytes: 28, message: 32, size: 288 };
const CHECK = { checks: 0, checksBytes: 4, memory: 8, memoryBytes: 12, memoryNeeded: 16, error: 24, message: 40, size: 296 };
const GENERATION = { source: 24 };
const SESSION = { memory: 0, memoryBytes: 4, size: 136 };
const SAMPLING = { temperature: 0, topP: 8, minP: 16, repetitionPenalty: 24 };
const REQUEST = {
  seed: 32, topK: 40, prompt: 48, stops: 52, source: 56, newTokens: 60, promptCount: 72, stopCount: 76, mostNewTokens: 80, ending: 92,
  message: 96, size: 352,
};
const AT_MOST_NEW_TOKENS = 2, LEAST_SESSION_TOKENS = 1024;
const PAGE_BYTES = 65536, ADDRESSES = 2 ** 32;

/** `code` is the name of the library's status, such as "BAD_SHAPE". */
export class ModelError extends Error {
  constructor(message, code = "BAD_ARGUMENT") {
    super(message);
    this.name = "ModelError";
    this.code = code;
  }
}

export class Model {
  #library; #methods; #read; #generation;

  /**
   * `folder` is the URL of the export, or in Node its path, and is by default this file's.
   * Or `read(name)` gives each file, as a Response or as bytes. Without `checksum`, damaged weights give wrong answers.
   */
  static async open(options = {}) {
    if (options?.constructor !== Object) throw new ModelError("open takes an object, as in: Model.open({ folder })");
    const { folder, read = readerOf(folder), checksum = true } = options;
    const manifest = new TextDecoder().decode(await bytesOf(read, "model.json"));
    const about = await explained("model.json is damaged", () => JSON.parse(manifest));
    if (about?.target !== "wasm32") throw new ModelError(`This export is for ${about?.target}. Export again with --target wasm32.`, "BAD_PROCESSOR");
    const code = await bytesOf(read, about.library);
    const { instance } = await explained(
      `${about.library} is damaged, or this engine lacks WebAssembly SIMD`, () => WebAssembly.instantiate(code), "BAD_PROCESSOR");
    const library = new Library(instance.exports, about);
    await library.open(chunksOf(read, about.weights), checksum);
    return new Model(library, about, read);
  }

  constructor(library, about, read) {
    if (!(library instanceof Library)) throw new ModelError("Open a model with: await Model.open()");
    this.#library = library;
    this.#read = read;
    this.#generation = about.generation;
    this.#methods = new Map(about.methods.map((method, number) => [method.name, {
      number,
      inputs: method.inputs.map((port, index) => ({ ...port, ...library.shapesOf(number, index) })),
      outputs: method.outputs,
      state: new Map(),
    }]));
    const forward = this.#methods.get("forward");
    this.methods = [...this.#methods.keys()];
    /** Each has a name, a dtype, a `shape` with -1 for a size that varies, and the `usualShape`. */
    this.inputs = structuredClone(forward.inputs.filter((port) => !port.is_state));
    this.outputs = structuredClone(forward.outputs);
  }

  /**
   * Gives each output by name, as `{ data, shape }` with a typed array of its own.
   * An input is such an object, or nested arrays. A flat array will do if only one size beside the batch varies.
   * State that is left out is what the last call left.
   * With `ignoresPadding`, outputs at masked positions may pass the tolerance, which can be faster.
   */
  run(inputs, { method = "forward", ignoresPadding = false } = {}) {
    const chosen = this.#methods.get(method);
    if (!chosen) throw new ModelError(`The model has no method ${method}. It has: ${this.methods.join(", ")}.`);
    const outputs = this.#opened().run(chosen, tensorsFor(chosen, inputs), ignoresPadding);
    for (const { name, is_state } of chosen.inputs) if (is_state) chosen.state.set(name, structuredClone(outputs[`new_${name}`]));
    return outputs;
  }

  /** The new ids that follow the prompt's, as an array. The options are those of `stream`. */
  generate(prompt, options) { return [...this.stream(prompt, options)]; }

  /**
   * Yields each new id, a stop token too. What the prompt shares with the last text is not read again.
   * The options are `maxNewTokens`, `stopTokens`, `doSample`, `temperature`, `topK`, `topP`, `minP`, `repetitionPenalty` and `seed`.
   * They default to the model's. With an encoder, the prompt is what that reads, and there is `decoderPrompt` too.
   */
  *stream(prompt, options = {}) {
    const about = this.#generation;
    if (!about) throw new ModelError("This export doesn't generate. If its model does, the export's notes said why.");
    const { maxNewTokens = 256, stopTokens = about.stops, decoderPrompt = about.start, ...settings } = options;
    if (!(Number.isSafeInteger(maxNewTokens) && maxNewTokens > 0)) throw new ModelError(`maxNewTokens must be a whole number above 0, not ${maxNewTokens}.`);
    const request = {
      ...samplingFor(about, settings),
      text: idsIn("The prompt", about.source ? decoderPrompt : prompt),
      stops: idsIn("stopTokens", stopTokens),
      source: about.source && { dtype: about.source.dtype, ...asTensor({ ...about.source, shape: this.#opened().sourceShape() }, prompt) },
    };
    for (let count = 0, goesOn = true; goesOn && count < maxNewTokens; count++) {
      goesOn = this.#opened().addToken(request);
      yield request.text.at(-1);
    }
  }

  /** Compares with PyTorch's stored answers, and gives the error. Throws if that is over the limit. */
  async selfTest() {
    const checks = await bytesOf(this.#read, "checks.npz");
    return this.#opened().check(checks);
  }

  /** What the model holds: its weights, and room for its largest call so far. */
  get memoryBytes() { return this.#library?.memory.buffer.byteLength ?? 0; }

  /** Leaves that memory to the garbage collector. */
  close() { this.#library = undefined; }

  #opened() {
    if (!this.#library) throw new ModelError("The model is closed.");
    return this.#library;
  }
}

// ---- The library. It has no heap: each call lays its memory out afresh, after the weights.

class Library {
  constructor(exports, about) {
    exports._initialize?.();
    this.memory = exports.memory;
    this.view = new DataView(this.memory.buffer);
    this.top = this.memory.buffer.byteLength;
    this.function = (name) => exports[`${about.name}_${name}`];
    this.description = this.function("describe")?.();
    if (!this.description || this.text(this.word(this.description + DESCRIPTION.id)) !== about.id)
      throw new ModelError(`${about.library} and model.json come from different exports. Copy the folder again.`);
  }

  async open(chunks, checksum) {
    const room = this.word(this.description + DESCRIPTION.weightsBytes), weights = this.take(room);
    let bytes = 0;
    for await (const chunk of chunks) {
      // The library refuses any other length, before it reads.
      if (bytes + chunk.length <= room) this.bytes(weights + bytes, chunk.length).set(chunk);
      bytes += chunk.length;
    }
    this.model = this.struct(MODEL, {});
    const options = this.struct(OPTIONS, { weights, weightsBytes: Math.min(bytes, ADDRESSES - 1), skipsChecksum: !checksum });
    this.throwIf(this.function("open")(this.model, options), this.model + MODEL.message);
    this.session = this.struct(SESSION, {});
    this.firstFree = this.sessionMemory = this.take(0);
  }

  shapesOf(method, input) {
    const methods = this.word(this.description + DESCRIPTION.methods);
    const port = this.word(methods + method * METHOD.size + METHOD.inputs) + input * PORT.size, rank = this.word(port + PORT.rank);
    return { shape: this.shape(port + PORT.shape, rank), usualShape: this.shape(port + PORT.usualShape, rank) };
  }

  run(method, inputs, ignoresPadding) {
    this.top = this.firstFree;
    const tensors = this.zeros((inputs.length + method.outputs.length) * TENSOR.size), outputs = tensors + inputs.length * TENSOR.size;
    inputs.forEach((input, index) => input && this.putTensor(tensors + index * TENSOR.size, input, method.inputs[index].dtype));
    const counts = { inputCount: inputs.length, outputCount: method.outputs.length };
    const call = this.struct(CALL, { inputs: tensors, outputs, ...counts, method: method.number, ignoresPadding: Boolean(ignoresPadding) });
    this.throwIf(this.function("prepare")(this.model, call, call + CALL.memoryBytes), call + CALL.message);
    const places = method.outputs.map((_, index) => outputs + index * TENSOR.size);
    for (const at of places) this.write(at, TENSOR, { data: this.take(this.word(at + TENSOR.bytes)) });
    this.write(call, CALL, { memory: this.take(this.word(call + CALL.memoryBytes)) });
    this.throwIf(this.function("run")(this.model, call), call + CALL.message);
    return Object.fromEntries(method.outputs.map((port, index) => [port.name, this.getTensor(places[index], port.dtype)]));
  }

  sourceShape() {
    const port = this.word(this.function("describe_generation")() + GENERATION.source);
    return this.shape(port + PORT.shape, this.word(port + PORT.rank));
  }

  // Appends a token to the request's text, and returns whether more may follow.
  addToken(request) {
    if (request.text.length > (this.sessionTokens ?? 0) || request.source && request !== this.lastRequest) this.enlargeSession(request);
    const call = this.putRequest(request), newTokens = this.zeros(4);
    this.write(call, REQUEST, { newTokens, mostNewTokens: 1 });
    this.lastRequest = undefined;
    this.throwIf(this.function("generate")(this.model, this.session, call), call + REQUEST.message);
    this.lastRequest = request;
    request.seed = this.view.getBigUint64(call + REQUEST.seed, true);
    request.text.push(this.word(newTokens));
    return this.word(call + REQUEST.ending) === AT_MOST_NEW_TOKENS;
  }

  // Its memory lies between the weights and each call's. With more of it, the session reads its text again.
  enlargeSession(request) {
    this.lastRequest = undefined;
    const tokens = Math.max(2 * request.text.length, LEAST_SESSION_TOKENS), call = this.putRequest(request), bytes = this.zeros(4);
    this.write(call, REQUEST, { mostNewTokens: tokens });
    this.throwIf(this.function("prepare_session")(this.model, call, bytes), call + REQUEST.message);
    const memoryBytes = this.word(bytes);
    this.top = this.sessionMemory;
    this.write(this.session, SESSION, { memory: this.take(memoryBytes), memoryBytes });
    [this.firstFree, this.sessionTokens] = [this.top, tokens];
  }

  putRequest(request) {
    this.top = this.firstFree;
    const { text, stops, source, topK } = request, [prompt, stopsAt] = [text, stops].map((ids) => this.put(asBytes(Int32Array.from(ids))));
    const call = this.struct(REQUEST, { prompt, promptCount: text.length, stops: stopsAt, stopCount: stops.length, topK });
    if (source && request !== this.lastRequest) {
      const tensor = this.zeros(TENSOR.size);
      this.putTensor(tensor, source, source.dtype);
      this.write(call, REQUEST, { source: tensor });
    }
    for (const [name, offset] of Object.entries(SAMPLING)) this.view.setFloat64(call + offset, request[name], true);
    this.view.setBigUint64(call + REQUEST.seed, request.seed, true);
    return call;
  }

  check(file) {
    this.top = this.firstFree;
    // With no memory, the first call only says how much it needs.
    const check = this.struct(CHECK, { checks: this.put(file), checksBytes: file.length });
    this.function("check")(this.model, check);
    const memoryBytes = this.word(check + CHECK.memoryNeeded);
    this.write(check, CHECK, { memory: this.take(memoryBytes), memoryBytes });
    this.throwIf(this.function("check")(this.model, check), check + CHECK.message);
    return this.view.getFloat64(check + CHECK.error, true);
  }

  putTensor(at, { data, shape }, dtype) {
    this.write(at, TENSOR, { data: this.put(asBytes(data)), bytes: data.byteLength, type: TYPES.indexOf(dtype), rank: shape.length });
    shape.forEach((size, axis) => this.view.setBigInt64(at + TENSOR.shape + 8 * axis, BigInt(size), true));
  }

  getTensor(at, dtype) {
    const copy = this.bytes(this.word(at + TENSOR.data), this.word(at + TENSOR.bytes)).slice();
    return { data: new ARRAYS[dtype](copy.buffer), shape: this.shape(at + TENSOR.shape, this.word(at + TENSOR.rank)) };
  }

  // Growing detaches every view of the memory, so only addresses are kept across this.
  take(bytes) {
    const start = Math.ceil(this.top / ALIGNMENT) * ALIGNMENT, missing = start + bytes - this.memory.buffer.byteLength;
    if (missing > 0) {
      try {
        this.memory.grow(Math.ceil(missing / PAGE_BYTES));
      } catch {
        throw new ModelError(`WebAssembly's memory can't grow to the ${start + bytes} bytes that this needs.`, "NO_MEMORY");
      }
      this.view = new DataView(this.memory.buffer);
    }
    this.top = start + bytes;
    return start;
  }

  put(bytes) {
    const at = this.take(bytes.length);
    this.bytes(at, bytes.length).set(bytes);
    return at;
  }

  zeros(count) { return this.put(new Uint8Array(count)); }
  struct(layout, fields) { return this.write(this.zeros(layout.size), layout, fields); }

  write(at, layout, fields) {
    for (const [name, value] of Object.entries(fields)) this.view.setUint32(at + layout[name], value, true);
    return at;
  }

  bytes(at, count) { return new Uint8Array(this.memory.buffer, at, count); }
  word(at) { return this.view.getUint32(at, true); }
  shape(at, rank) { return Array.from({ length: rank }, (_, axis) => Number(this.view.getBigInt64(at + 8 * axis, true))); }

  text(at) {
    const bytes = new Uint8Array(this.memory.buffer).subarray(at, at + MESSAGE_BYTES);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }

  throwIf(status, message) { if (status) throw new ModelError(`${this.text(message)}.`, STATUSES[status]); }
}

// ---- Inputs.

const isList = (value) => Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
const countOf = (shape) => shape.reduce((count, size) => count * size, 1);
const numbersPerElement = (port) => (port.dtype === "complex64" ? 2 : 1);

// With nothing for state that is still as it was exported.
function tensorsFor(method, inputs) {
  const names = method.inputs.map((port) => port.name);
  if (typeof inputs !== "object" || !inputs || isList(inputs)) throw new ModelError(`Give the inputs by name, as { ${names.join(", ")} }.`);
  const given = new Map(Object.entries(inputs)), unknown = [...given.keys()].find((name) => !names.includes(name));
  if (unknown !== undefined) throw new ModelError(`The model has no input ${unknown}. It takes: ${names.join(", ")}.`);
  const tensors = [];
  for (const port of method.inputs) {
    const first = tensors[0];
    if (given.get(port.name) != null) tensors.push(asTensor(port, given.get(port.name)));
    else if (port.is_state) tensors.push(method.state.get(port.name));
    else if (port.fill != null && first) tensors.push(asTensor(port, { data: Array(countOf(first.shape)).fill(port.fill), shape: first.shape }));
    else throw new ModelError(`The model needs the input ${port.name}: ${port.text}.`);
  }
  return tensors;
}

function asTensor(port, value) {
  // onnxruntime-web and transformers.js call a shape `dims`.
  const isWrapped = typeof value === "object" && !isList(value), stated = isWrapped ? value.shape ?? value.dims : undefined;
  const nested = isWrapped ? value.data : value, nesting = nestingOf(nested);
  const data = converted(port, nesting.length === 1 ? nested : flattened(port, nested, nesting, []));
  if (port.dtype === "complex64" && nesting.length > 1) nesting.pop();
  const shape = stated ?? (isList(nested) && !isList(nested[0]) ? impliedShape(port, data.length / numbersPerElement(port)) : nesting);
  const sizes = isList(shape) ? Array.from(shape, (size) => (typeof size === "bigint" ? Number(size) : size)) : [NaN];
  if (sizes.length > MAX_RANK || !sizes.every((size) => Number.isSafeInteger(size) && size >= 0))
    throw new ModelError(`${port.name} has the shape [${shape}], but must be ${port.text}.`, "BAD_SHAPE");
  const needed = countOf(sizes) * numbersPerElement(port);
  if (data.length !== needed) throw new ModelError(`${port.name} has ${data.length} values, but the shape [${sizes}] needs ${needed}.`, "BAD_SHAPE");
  return { data, shape: sizes };
}

function idsIn(name, value) {
  if (typeof value === "string") throw new ModelError(`${name} is a text, and must be token ids. model.mjs has no tokenizer.`);
  const port = { name, dtype: "int32", text: "one sequence of token ids", shape: [-1] }, { data, shape } = asTensor(port, value);
  if (shape.length > 2 || (shape.length === 2 && shape[0] !== 1)) throw new ModelError(`${name} has the shape [${shape}], but must be ${port.text}.`, "BAD_SHAPE");
  return Array.from(data);
}

// Giving a temperature or a filter turns sampling on. The library checks the ranges, and takes a zero to turn a setting off.
function samplingFor({ samples, sampling, vocabulary }, { doSample, seed = Math.floor(Math.random() * 2 ** 53), ...options }) {
  const { temperature, top_k: topK, top_p: topP, min_p: minP, repetition_penalty: repetitionPenalty } = sampling;
  const settings = { temperature, topK, topP, minP, repetitionPenalty, seed };
  for (const [name, value] of Object.entries({ ...options, seed }).filter(([, value]) => value !== undefined)) {
    const isWhole = name === "topK" || name === "seed";
    if (!(name in settings)) throw new ModelError(`There is no option ${name}. For sampling there are: doSample, ${Object.keys(settings).join(", ")}.`);
    if (isWhole ? !Number.isSafeInteger(value) : typeof value !== "number") throw new ModelError(`${name} must be a ${isWhole ? "whole " : ""}number, not ${value}.`);
    settings[name] = value;
    samples ||= name !== "seed" && name !== "repetitionPenalty";
  }
  return {
    temperature: doSample ?? samples ? settings.temperature : 0, topK: Math.max(Math.min(settings.topK, vocabulary), -1), minP: settings.minP,
    topP: settings.topP === 0 ? Number.MIN_VALUE : settings.topP, repetitionPenalty: settings.repetitionPenalty || NaN, seed: BigInt.asUintN(63, BigInt(seed)),
  };
}

function nestingOf(value) {
  const sizes = [];
  for (; isList(value) && sizes.length <= MAX_RANK; value = value[0]) sizes.push(value.length);
  return sizes;
}

function flattened(port, value, [size, ...inner], values) {
  if (size === undefined) values.push(value);
  else if (isList(value) && value.length === size) for (const item of value) flattened(port, item, inner, values);
  else throw new ModelError(`The rows of ${port.name} differ in length. Pad them to one shape: ${port.text}.`, "BAD_SHAPE");
  return values;
}

function impliedShape(port, count) {
  const varying = (shape) => shape.filter((size) => size < 0).length;
  const shape = port.shape.map((size, axis) => (axis === 0 && size < 0 && varying(port.shape) > 1 ? 1 : size));
  const missing = count / Math.abs(countOf(shape));
  if (varying(shape) > 1 || (varying(shape) && !Number.isInteger(missing)))
    throw new ModelError(`${count} values don't tell the shape of ${port.name}: ${port.text}. Give it as { data, shape }.`, "BAD_SHAPE");
  return shape.map((size) => (size < 0 ? missing : size));
}

// Any numbers serve as floats. Integers and bools must keep their values.
function converted(port, values) {
  const Kind = ARRAYS[port.dtype], isFloat = Kind === Float32Array || Kind === Float64Array;
  if (values instanceof Kind && port.dtype !== "bool") return values;
  const data = new Kind(values.length);
  for (let index = 0; index < values.length; index++) {
    const value = values[index], isNumeric = typeof value === "number" || typeof value === "bigint" || typeof value === "boolean";
    const isWhole = isNumeric && (typeof value !== "number" || Number.isSafeInteger(value));
    if (isFloat ? isNumeric : isWhole) data[index] = Kind === BigInt64Array ? BigInt(value) : Number(value);
    if (isFloat ? !isNumeric : !isWhole || data[index] != value || (port.dtype === "bool" && value > 1))
      throw new ModelError(`${port.name} holds ${typeof value === "string" ? JSON.stringify(value) : String(value)}, but must be ${port.text}.`);
  }
  return data;
}

// ---- Files.

const asBytes = (data) => (ArrayBuffer.isView(data) ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength) : new Uint8Array(data));
// A name that bundlers don't follow.
const nodeModule = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);

function readerOf(folder = new URL(/* webpackIgnore: true */ /* @vite-ignore */ "./", import.meta.url)) {
  const base = String(folder).replace(/\/?$/, "/");
  return async (name) => {
    if (!globalThis.process?.versions?.node || /^https?:/.test(base)) return fetch(base + name);
    return (await nodeModule("fs")).createReadStream(base.startsWith("file:") ? new URL(name, base) : base + name, { highWaterMark: 1 << 20 });
  };
}

// Weights go straight to their place, so they are never in memory twice.
async function* chunksOf(read, name) {
  try {
    const file = await read(name);
    if (file.ok === false) throw new Error(`${file.url} gave the status ${file.status}`);
    if (file.body) for (let reader = file.body.getReader(), part; !(part = await reader.read()).done; ) yield part.value;
    else if (file[Symbol.asyncIterator]) yield* file;
    else yield asBytes(file);
  } catch (error) {
    throw new ModelError(`Can't read ${name}: ${error.message}`, "BAD_WEIGHTS");
  }
}

async function bytesOf(read, name) {
  const chunks = [];
  for await (const chunk of chunksOf(read, name)) chunks.push(chunk);
  const whole = new Uint8Array(chunks.reduce((bytes, chunk) => bytes + chunk.length, 0));
  chunks.reduce((at, chunk) => (whole.set(chunk, at), at + chunk.length), 0);
  return whole;
}

async function explained(cause, work, code) {
  try {
    return await work();
  } catch (error) {
    throw new ModelError(`${cause}: ${error.message}`, code);
  }
}
