for (const slider of document.querySelectorAll(".slider")) {
  const input = slider.querySelector("input");
  const frames = slider.querySelectorAll("img");
  input.addEventListener("input", () => {
    frames.forEach((frame, index) => (frame.hidden = index !== input.valueAsNumber));
    slider.querySelector("output").textContent = frames[input.valueAsNumber].alt;
  });
}
