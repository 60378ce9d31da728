// Reads the user's files as text or as images, and refuses all others with the reason.

import { formatSize } from "./format.js";
import { randomId } from "./messages.js";

/** @import { Info } from "./api.js" */

/**
 * @typedef {object} Attachment
 * @property {string} id
 * @property {"text" | "image"} kind
 * @property {string} name
 * @property {number} size The file's bytes.
 * @property {string} data The text, or an image's `data:` URL.
 */

/** The first bytes of each kind of image that both browsers and the server read. */
const IMAGES = new Map([
  ["image/png", /^\x89PNG/],
  ["image/jpeg", /^\xff\xd8\xff/],
  ["image/gif", /^GIF8[79]a/],
  ["image/webp", /^RIFF.{4}WEBP/s],
  ["image/bmp", /^BM.{4}\0{4}/s],
]);

/**
 * @param {ArrayBuffer} bytes
 * @param {string} start The first bytes, one character each.
 */
function decodeText(bytes, start) {
  const encoding = { "\xff\xfe": "utf-16le", "\xfe\xff": "utf-16be" }[start.slice(0, 2)];
  if (start.startsWith("%PDF-")) throw new Error("it is a PDF. Attach its text instead");
  try {
    // The decoder drops a byte order mark.
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return text.replace(/\r\n?/g, "\n");
  } catch {
    // Bytes that do not decode are refused as those with a NUL are.
  }
  throw new Error("it is not text in UTF-8, or in UTF-16 with a byte order mark. Save it as UTF-8");
}

/**
 * @param {Blob} image
 * @returns {Promise<string>}
 */
function dataUrl(image) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onloadend = () => {
      if (typeof reader.result === "string") resolve(reader.result);
      else reject(new Error("it cannot be read"));
    };
    reader.readAsDataURL(image);
  });
}

/**
 * @param {File} file
 * @param {Info | undefined} info
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file, info) {
  if (!info) throw new Error("the page is not connected to the server yet");
  const tooLarge = `it is too large. A request to this server may take ${formatSize(info.max_body_bytes)}`;
  // Text in UTF-16 may shrink to half of its file.
  if (file.size > 2 * info.max_body_bytes) throw new Error(tooLarge);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error("it cannot be read. If it is a folder, attach the files in it");
  });
  const start = String.fromCharCode(...new Uint8Array(bytes.slice(0, 12)));
  const type = [...IMAGES].find(([, signature]) => signature.test(start))?.[0];
  if (type && !info.images) {
    throw new Error("this server takes no images. That needs a model that can see, and --vision");
  }
  if (!type && info.images && /^image\/(?!svg)/.test(file.type)) {
    throw new Error("it is not a PNG, JPEG, GIF, WebP or BMP image. Save it as one of those");
  }
  const data = type ? await dataUrl(new Blob([bytes], { type })) : decodeText(bytes, start);
  if (data === "") throw new Error("it is empty");
  if (new Blob([data]).size > info.max_body_bytes) throw new Error(tooLarge);
  return { id: randomId(), kind: type ? "image" : "text", name: file.name, size: file.size, data };
}
