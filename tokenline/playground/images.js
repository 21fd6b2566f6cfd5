// Turns a user's file into an image that the server takes. An image is {name, blob}.

import { element } from "./dom.js";

const LONGEST_SHRUNK_SIDE = 2048;
const JPEG_QUALITY = 0.9;

/**
 * `limits` is the model's `images` from /v1/models. `others` are the images that the conversation
 * has so far: every request carries them all, so they count towards the limits.
 * Returns {image, isShrunk}, or throws an Error whose message is for the user.
 */
export async function readImage(file, limits, others) {
  if (others.length >= limits.max_count) {
    throw new Error(`This server takes no more than ${limits.max_count} in one conversation.`);
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("It is not an image that this browser can read.");
  });
  const freeBytes = limits.max_bytes - others.reduce((sum, { blob }) => sum + blob.size, 0);
  const fits =
    limits.media_types.includes(file.type) &&
    bitmap.width * bitmap.height <= limits.max_pixels &&
    file.size <= freeBytes;
  // The bytes are copied, as a File can no longer be read once it changes on the disk.
  const blob = fits
    ? new Blob([await file.arrayBuffer()], { type: file.type })
    : await shrink(bitmap, limits.max_pixels);
  bitmap.close();
  if (blob.size > freeBytes) {
    const limit = limits.max_bytes.toLocaleString("en");
    throw new Error(`The images of one conversation may take ${limit} bytes on this server.`);
  }
  return { image: { name: file.name, blob }, isShrunk: !fits };
}

function shrink(bitmap, maxPixels) {
  const { width, height } = bitmap;
  const scale = Math.min(
    1,
    LONGEST_SHRUNK_SIDE / Math.max(width, height),
    Math.sqrt(maxPixels / (width * height)),
  );
  const size = [width, height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = new OffscreenCanvas(...size);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency
  context.fillRect(0, 0, ...size);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, ...size);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

export function dataUrl({ blob }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

const objectUrls = new WeakMap();
const unusedUrls = new FinalizationRegistry(URL.revokeObjectURL);

export function thumbnail(image) {
  if (!objectUrls.has(image)) {
    objectUrls.set(image, URL.createObjectURL(image.blob));
    unusedUrls.register(image, objectUrls.get(image));
  }
  return element("img", { src: objectUrls.get(image), alt: image.name, title: image.name });
}
