// The page is complete without this script, which adds hiding runs, reading values and reloading.
"use strict";

const boxes = [...document.querySelectorAll("#runs input")];
const readout = document.getElementById("readout");

function showCheckedRuns() {
  for (const box of boxes) {
    for (const part of document.querySelectorAll(`.run.run-${box.value}`)) part.classList.toggle("off", !box.checked);
  }
  // The history entry outlasts a reload, and needs no permission on a file: page.
  history.replaceState({ hidden: boxes.filter((box) => !box.checked).map((box) => box.parentNode.textContent) }, "");
}

function nearestPoint(svg, event) {
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  let best = null;
  for (const series of svg.querySelectorAll(".run:not(.off)")) {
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
  readout.style.left = `${Math.min(event.clientX + 14, innerWidth - readout.offsetWidth - 20)}px`;
  readout.style.top = `${event.clientY - readout.offsetHeight - 8}px`;
}

for (const box of boxes) {
  box.checked = !history.state?.hidden.includes(box.parentNode.textContent);
  box.addEventListener("change", showCheckedRuns);
}
showCheckedRuns();
for (const svg of document.querySelectorAll("svg")) {
  svg.addEventListener("pointermove", (event) => showValue(svg, event));
  svg.addEventListener("pointerleave", () => point(null));
}
const seconds = Number(document.body.dataset.reloadSeconds);
if (seconds) setInterval(() => document.hidden || location.reload(), 1000 * Math.max(seconds, 1));
