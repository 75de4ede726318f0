// Keep what the pointer aims at where it is, while the page around it changes.

let pointer = null;

const underPointer = () => pointer && document.elementFromPoint(pointer.x, pointer.y);

// A table's rows stay in their places for as long as the pointer is in its card.
export const isHeld = (node) => node.dataset?.steady != null && node.closest("section").contains(underPointer());

export function followPointer(onRelease) {
  let card;
  const move = (to) => {
    pointer = to;
    const before = card;
    card = underPointer()?.closest("section");
    if (before !== card && before?.querySelector("[data-held]")) onRelease();
  };
  // A finger aims at nothing between taps.
  addEventListener("pointermove", (event) => move(event.pointerType === "touch" ? null : { x: event.clientX, y: event.clientY }));
  document.documentElement.addEventListener("pointerleave", () => move(null));
}

// Cards above it grow and shrink. At the top of the page, a margin does what scrolling cannot.
export function inPlace(main, change) {
  const aim = underPointer()?.closest("main button, main tbody tr, main section");
  const before = aim?.getBoundingClientRect().top;
  main.style.marginTop = "";
  change();
  if (!aim?.isConnected) return;
  const drift = () => aim.getBoundingClientRect().top - before;
  scrollBy(0, drift());
  if (drift() < -1) main.style.marginTop = `${-drift()}px`;
}
