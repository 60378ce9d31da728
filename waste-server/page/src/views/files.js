// Shows the files of a message.

import { element, icon, iconButton } from "../dom.js";
import { formatSize } from "../format.js";

/** @import { Attachment } from "../attachments.js" */

/**
 * @param {Attachment} attachment
 * @param {() => unknown} [remove]
 */
export function attachmentItem({ kind, name, size, data }, remove) {
  return element(
    "li",
    {},
    kind === "image" ? element("img", { src: data, alt: "" }) : icon("file"),
    element("bdi", { title: name }, name),
    element("span", { className: "small" }, formatSize(size)),
    ...(remove ? [iconButton("close", `Remove ${name}`, remove)] : []),
  );
}
