// What this browser remembers. Where storage is blocked, a choice lasts until the page is closed.

const chosen = new Map();

export function recall(name) {
  try {
    return localStorage.getItem(`attestream.${name}`);
  } catch {
    return chosen.get(name) ?? null;
  }
}

export function remember(name, value) {
  try {
    localStorage.setItem(`attestream.${name}`, value);
  } catch {
    chosen.set(name, value);
  }
}

/** Until someone chooses, the theme is the system's. */
export function applyTheme() {
  document.documentElement.dataset.theme = recall("theme") ?? "system";
}

export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  remember("theme", (recall("theme") ?? system) === "dark" ? "light" : "dark");
  applyTheme();
}

// What belongs to whoever is signed in, such as their name. It stays in this tab, and goes when they do.

const PERSONAL = "attestream.personal";
let personal = {};
try {
  personal = JSON.parse(sessionStorage.getItem(PERSONAL)) ?? {};
} catch {
  // It lasts until the page is loaded again.
}

function keepPersonal(values) {
  personal = values;
  try {
    sessionStorage.setItem(PERSONAL, JSON.stringify(values));
  } catch {
    // As above.
  }
}

export const recallPersonal = (name) => personal[name];
export const rememberPersonal = (name, value) => keepPersonal({ ...personal, [name]: value });

/** Forgets all that was another token's. */
export function belongTo(tokenId) {
  if (personal.tokenId !== tokenId) keepPersonal({ tokenId });
}
