// Keeps the values of the controls in the history entry, so that Back and Reload return to the same view.
// The controls have autocomplete="off", since a browser restores them only after the page has been drawn.
const controls = [...document.querySelectorAll("input, select")];
const restoredValues = history.state ?? {};

function getControlKey(control) {
  return `${control.form?.id ?? ""}/${control.id || control.name}`;
}

function saveControls() {
  const getValue = (control) => (control.type === "checkbox" ? control.checked : control.value);
  history.replaceState(Object.fromEntries(controls.map((control) => [getControlKey(control), getValue(control)])), "");
}

function restoreControl(control) {
  const value = restoredValues[getControlKey(control)];
  if (value === undefined) return;
  control[control.type === "checkbox" ? "checked" : "value"] = value;
  if (control.selectedIndex === -1) control.selectedIndex = 0; // The report was written again, without that option.
}

controls.forEach(restoreControl);
for (const type of ["change", "click", "hashchange"]) addEventListener(type, saveControls);
addEventListener("submit", (event) => event.preventDefault());
