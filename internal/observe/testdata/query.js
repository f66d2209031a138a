// Loads a trace with Perfetto's trace processor, and prints the text that a query gives.
//
//   node query.js FOLDER TRACE SQL
//
// FOLDER has Perfetto's web interface, whose engine is made for a browser's worker and speaks protobuf.
const fs = require("fs"), path = require("path"), vm = require("vm");
const [folder, trace, sql] = process.argv.slice(2);

const varint = (n) => (n < 128 ? [n] : [(n & 127) | 128, ...varint(n >>> 7)]);
const number = (tag, n) => Buffer.from([...varint(tag << 3), ...varint(n)]);
const bytes = (tag, data) => Buffer.concat([Buffer.from([...varint((tag << 3) | 2), ...varint(data.length)]), data]);

const worker = {
  console, TextDecoder, performance, crypto, setTimeout, Uint8Array, location: { href: "" }, importScripts() {},
  XMLHttpRequest: class {
    open(_, name) { this.response = fs.readFileSync(path.join(folder, name)); }
    send() {}
  },
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const replies = [], port = { postMessage: (data) => replies.push(data) };
worker.onmessage({ data: port });
const [append, finalize, query] = [1, 2, 3];
const requests = [
  [number(2, append), bytes(101, fs.readFileSync(trace))],
  [number(2, finalize)],
  [number(2, query), bytes(103, bytes(1, Buffer.from(`select char(60, 60) || (${sql}) || char(62, 62) as answer`)))],
];

process.once("beforeExit", () => { // by when the engine has started
  requests.forEach((request, i) => port.onmessage({ data: bytes(1, Buffer.concat([number(1, i), ...request])) }));
  const text = Buffer.concat(replies).toString();
  console.log(text.match(/<<(.*)>>/s)?.[1] ?? text);
});
