// Draws the map of layers by experts. Every expert gets at least one pixel of the screen.

import { byId, setText } from "../dom.js";
import { formatCount, plural } from "../format.js";

/** @import { Snapshot } from "../api.js" */

/** The states, in the order of their two-bit codes. */
const STATES = ["on disk", "cached", "in use", "streamed"];
/** In CSS pixels. */
const MAX_CELL_HEIGHT = 14;

const canvas = byId("map", HTMLCanvasElement);
const caption = byId("map-caption", HTMLElement);

/** @param {Snapshot["map"]} map */
function unpack({ layers, experts, cells }) {
  const bytes = atob(cells);
  const states = new Uint8Array(layers.length * experts);
  return states.map((_, at) => (bytes.charCodeAt(at >> 2) >> ((at & 3) * 2)) & 3);
}

/** @param {number} state Its colour in the legend is returned as one pixel of an image. */
function pixelOf(state) {
  const { backgroundColor } = getComputedStyle(byId(`swatch-${state}`, HTMLElement));
  const channels = (backgroundColor.match(/\d+/g) ?? []).slice(0, 3).map(Number);
  return new DataView(Uint8Array.of(...channels, 255).buffer).getUint32(0, true);
}

/**
 * Divides the canvas, in the screen's pixels. A layer that is too long wraps onto several lines.
 * @param {Snapshot["map"]} map
 */
function layOut({ layers, experts }) {
  const width = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio));
  const lines = Math.ceil(experts / width);
  const columns = Math.ceil(experts / lines);
  const room =
    (parseFloat(getComputedStyle(canvas).getPropertyValue("--room")) * devicePixelRatio) /
    (layers.length * lines);
  const ideal = Math.min(Math.max(width / columns, 3), MAX_CELL_HEIGHT * devicePixelRatio);
  const cellHeight = Math.max(1, Math.floor(Math.min(ideal, room)));
  return { width, lines, columns, cellWidth: width / columns, cellHeight };
}

/** @param {Snapshot["map"]} map */
export function drawMap(map) {
  const { layers, experts } = map;
  const states = unpack(map);
  const context = canvas.getContext("2d");
  if (!context || states.length === 0) return;
  const { width, lines, columns, cellWidth, cellHeight } = layOut(map);
  const gap = Math.min(cellWidth, cellHeight) >= 4 ? Math.max(1, Math.floor(devicePixelRatio)) : 0;
  canvas.width = width;
  canvas.height = layers.length * lines * cellHeight;

  // A call to the canvas for each of 80,000 experts would take a core from the model.
  const image = context.createImageData(width, canvas.height);
  const pixels = new Uint32Array(image.data.buffer);
  const counts = STATES.map((name, state) => {
    const pixel = pixelOf(state);
    let count = 0;
    for (let at = states.indexOf(state); at >= 0; at = states.indexOf(state, at + 1)) {
      const expert = at % experts;
      const line = Math.floor(at / experts) * lines + Math.floor(expert / columns);
      const left = Math.round((expert % columns) * cellWidth);
      const right = Math.round(((expert % columns) + 1) * cellWidth);
      for (let y = line * cellHeight; y < (line + 1) * cellHeight - gap; y++) {
        pixels.fill(pixel, y * width + left, y * width + right - gap);
      }
      count += 1;
    }
    setText(byId(`count-${state}`, HTMLElement), formatCount(count));
    return `${formatCount(count)} ${name}`;
  });
  context.putImageData(image, 0, 0);

  const shape = `${plural(layers.length, "layer")} by ${plural(experts, "expert")}`;
  canvas.ariaLabel = `A map of ${shape}: ${counts.join(", ")}`;
  const describeAll = () => {
    setText(caption, lines > 1 ? `${shape}, each layer on ${lines} lines` : shape);
  };
  if (!canvas.matches(":hover")) describeAll();
  canvas.onpointerleave = describeAll;
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const line = Math.floor((offsetY * devicePixelRatio) / cellHeight);
    const row = Math.floor(line / lines);
    const expert = (line % lines) * columns + Math.floor((offsetX * devicePixelRatio) / cellWidth);
    const [layer, state] = [layers[row], STATES[states[row * experts + expert] ?? 0]];
    if (layer === undefined || expert >= experts) describeAll();
    else setText(caption, `Layer ${layer}, expert ${expert}: ${state ?? ""}`);
  };
}
