// A slider with two buttons, which selects one item of a list. `showItem` receives the item and a label of its index.
class Pager {
  #slider;
  #showItem;
  #items = null;

  constructor(container, showItem) {
    this.#slider = container.querySelector("input");
    this.#showItem = showItem;
    const [previousButton, nextButton] = container.querySelectorAll("button");
    previousButton.addEventListener("click", () => this.#select(this.#slider.valueAsNumber - 1));
    nextButton.addEventListener("click", () => this.#select(this.#slider.valueAsNumber + 1));
    this.#slider.addEventListener("input", () => this.#select(this.#slider.valueAsNumber));
  }

  // Selects the first item, or with `keepsSelection` the current one if `items` has it.
  setItems(items, keepsSelection = false) {
    const keptIndex = keepsSelection ? items.indexOf(this.#items[this.#slider.value]) : 0;
    const index = this.#items ? keptIndex : restoredValues[getControlKey(this.#slider)] ?? 0;
    this.#items = items;
    this.#slider.max = Math.max(items.length - 1, 0);
    this.#select(index);
  }

  #select(index) {
    this.#slider.value = index; // The slider clamps the index.
    const position = this.#slider.valueAsNumber;
    this.#showItem(this.#items[position], `${position + 1} of ${this.#items.length}`);
  }
}
