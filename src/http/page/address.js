// What the operator is looking at lives in the address, so that reload, Back and a pasted link all work.

const DEFAULTS = { view: "stuck", range: "1" };

/** `#ID` alone opens that message. */
export function place() {
  const hash = location.hash.slice(1);
  const given = hash && !hash.includes("=") ? { id: hash } : Object.fromEntries(new URLSearchParams(hash));
  return { ...DEFAULTS, ...given };
}

/** The address of this place with some parts changed. An empty part is left out. */
export function link(changes) {
  const parts = Object.entries({ ...place(), ...changes }).filter(([name, value]) => value && value !== DEFAULTS[name]);
  return `#${new URLSearchParams(parts)}`;
}

/** Corrects the address without adding a step for Back. */
export function redirect(changes) {
  history.replaceState(history.state, "", link(changes));
  dispatchEvent(new CustomEvent("moved"));
}

/** All the keystrokes in one field are one step for Back. */
export function go(changes, typedIn = null) {
  const isSameStep = typedIn !== null && history.state?.typedIn === typedIn;
  history[isSameStep ? "replaceState" : "pushState"]({ typedIn }, "", link(changes));
  dispatchEvent(new CustomEvent("moved", { detail: { isTyping: typedIn !== null } }));
}
