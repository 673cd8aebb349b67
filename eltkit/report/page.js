// The page is complete without this script, which adds hiding runs, reading values and reloading.
"use strict";

const boxes = [...document.querySelectorAll("#runs input")];
const readout = document.getElementById("readout");

function runName(box) {
  return box.parentNode.textContent;
}

function showCheckedRuns() {
  for (const part of document.querySelectorAll("[data-runs]")) {
    // A mean over seeds goes when any of them does, since it would no longer be the mean of those shown.
    const shown = part.dataset.runs.split(" ").every((run) => boxes[run].checked);
    part.classList.toggle("off", !shown);
  }
  const hidden = boxes.filter((box) => !box.checked).map(runName);
  // The history entry outlasts a reload, and needs no permission on a file: page.
  history.replaceState({ hidden }, "");
}

function nearestPoint(svg, event) {
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  let best = null;
  for (const series of svg.querySelectorAll("[data-points]:not(.off)")) {
    [...series.querySelector("polyline").points].forEach((point, index) => {
      const distance = Math.hypot(point.x - pointer.x, point.y - pointer.y);
      if (!best || distance < best.distance) best = { series, index, distance };
    });
  }
  return best;
}

function point(target) {
  document.querySelector(".pointed")?.classList.remove("pointed");
  target?.series.classList.add("pointed");
  readout.hidden = !target;
}

function showValue(svg, event) {
  const target = nearestPoint(svg, event);
  point(target);
  if (!target) return;
  const format = (value) => value.toLocaleString("en", { maximumSignificantDigits: Number.isInteger(value) ? 21 : 5 });
  const [x, y] = JSON.parse(target.series.dataset.points)[target.index].map(format);
  readout.textContent = `${target.series.dataset.name}\n${y} at ${x}`;
  const left = Math.min(event.clientX + 14, innerWidth - readout.offsetWidth - 20);
  readout.style.left = `${Math.max(left, 0)}px`;
  readout.style.top = `${event.clientY - readout.offsetHeight - 8}px`;
}

for (const box of boxes) {
  box.checked = !history.state?.hidden.includes(runName(box));
  box.addEventListener("change", showCheckedRuns);
}
showCheckedRuns();
for (const svg of document.querySelectorAll(".plot")) {
  svg.addEventListener("pointermove", (event) => showValue(svg, event));
  svg.addEventListener("click", (event) => showValue(svg, event)); // a finger does not hover
  svg.addEventListener("pointerleave", () => point(null));
}
const seconds = Number(document.body.dataset.reloadSeconds);
if (seconds) {
  setInterval(() => {
    if (!document.hidden) location.reload();
  }, 1000 * Math.max(seconds, 1));
}
